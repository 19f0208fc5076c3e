"""`preimage audit`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import preimage
from preimage.cli import options
from preimage.cli.output import complain, percent, plain, print_table
from preimage.errors import require
from preimage.runtime.files import check_outside

if TYPE_CHECKING:
    from preimage.auditing.results.report import Report


def audit(
    model: Annotated[
        str,
        Argument(
            help="A bundled model, a defence of the zoo, a model file, an ONNX file, hf:NAME, "
            "file.py:function or package.module:function.",
            show_default=False,
        ),
    ],
    data: options.Data,
    threat: Annotated[
        list[str] | None,
        Option(
            help="Such as linf:8/255, l2:1.5, l0:4 or patch:3, on pixels from 0 to 1. Repeat it "
            "for several. A norm alone, such as l2, finds each image's least change."
        ),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="CLASS", help="Count only attacks that reach this class.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="A folder for the report. Run again with it, the audit goes on."
        ),
    ] = None,
    limit: options.Limit = None,
    classes: Annotated[
        str | None,
        Option(help="The model's classes in score order: a,b,c or a file with one a line."),
    ] = None,
    size: options.Size = None,
    bits: options.Bits = None,
    mean: options.Mean = None,
    std: options.Std = None,
    queries: Annotated[
        int | None, Option(help="Send the model at most this many images for each audited one.")
    ] = None,
    fail_under: Annotated[
        str | None,
        Option(metavar="SHARE", help="Exit with 1 unless this much is robust: 0.8 or 80%."),
    ] = None,
    effort: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    identity: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Treat this submodule as the identity in the backward pass."),
    ] = None,
    certificates: Annotated[bool, Option(help="Use the model's proofs, if it has any.")] = True,
    draws: Annotated[int, Option(help="Runs of a random model to judge one image.")] = 32,
    batch_size: Annotated[
        int | None, Option(help="Images at once; lower it to save memory.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start over, replacing what the folder holds.")
    ] = False,
    budget: Annotated[
        str | None,
        Option(metavar="TIME", help="Stop after 90s, 10m or 2h, with a partial report."),
    ] = None,
    shard_size: Annotated[int | None, Option(help="Images that are saved at once.")] = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    split: options.Split = "test",
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> None:
    """Attack any classifier, get round hidden gradients, and report what is left."""
    from preimage.auditing.api import parse_threats
    from preimage.cli.audit_inputs import load_target, read_for

    least = None if fail_under is None else _share(fail_under)
    seconds = options.parse_duration(budget)
    has_radius = not threat or parse_threats(threat)[0][1]
    require(has_radius or least is None, "--fail-under needs a threat with a radius")
    if output:
        check_outside(output / "report.json", [data])
    subject = load_target(model, data)
    if isinstance(subject.module, preimage.InversionClassifier):
        threat = threat or subject.module.record.get("threat")
    require(threat, "name a threat, such as --threat linf:8/255 or --threat l2:1.5")
    subject.batch_size = batch_size or subject.batch_size
    images = read_for(
        subject,
        data,
        split=split,
        classes=classes,
        size=options.parse_size(size),
        bits=bits,
        limit=limit,
        seed=seed,
    )
    report = preimage.audit(
        subject,
        images.images,
        images.labels,
        threat or (),
        target=None if target is None else _class_number(target, images.classes),
        mean=options.parse_numbers(mean),
        std=options.parse_numbers(std),
        queries=queries,
        name=model,
        files=images.names,
        seed=seed,
        draws=draws,
        surrogates=dict.fromkeys(identity or (), "identity"),
        batch_size=batch_size,
        device=device,
        effort=effort,
        certificates=certificates,
        classes=images.classes,
        folder=output,
        overwrite=overwrite,
        budget=seconds,
        shard_size=shard_size,
        workers=workers,
        scheduler=scheduler,
        progress=True,
    )
    if as_json:
        print(json.dumps(report.summary()))
    else:
        _print(report, output)
    if report.stopped_by == "Ctrl-C":
        raise typer.Exit(130)
    if least is not None and not report.passes(least):
        is_complete = report.status == "complete"
        complain(
            f"robust accuracy {percent(report.robust_accuracy)} is under {percent(least)}"
            if is_complete
            else f"the audit is {report.status}, which passes no gate"
        )
        raise typer.Exit(1)


def _class_number(name: str, classes: Sequence[str]) -> int:
    require(name in classes or name.isdecimal(), f"there is no class {name!r} to be the target")
    return classes.index(name) if name in classes else int(name)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    require(0 <= share <= 1, f"--fail-under takes a share, such as 0.8 or 80%, not {text}")
    return share


def _remarks(report: "Report") -> str:
    proved = report.certified_accuracy
    return report.status + ("" if proved is None else f"; {percent(proved)} proved")


def _curve_rows(report: "Report") -> list[tuple[str, float, str]]:
    """A few points of the curve, for an audit with no radius."""
    curve = report.curve
    return [
        (
            f"{report.threat}:{curve['radii'][place]:.3g}",
            curve["adaptive"][place],
            f"at most; {percent(curve['proved'][place])} proved" if curve["proved"] else "at most",
        )
        for place in range(10, 100, 10)
        if curve and not report.has_radius
    ]


def _print(report: "Report", output: Path | None) -> None:
    print(plain(report.verdict))
    if report.stopped_by and output:
        print("Run the same command again to go on.")
    if not report.finished:
        return
    print()
    low, high = map(percent, report.robust_interval)
    robust = report.robust_accuracy if report.has_radius else None
    rows = [
        ("clean", report.clean_accuracy, ""),
        ("plain PGD", report.plain_accuracy, ""),
        *((part.threat, part.robust_accuracy, _remarks(part)) for part in report.parts),
        *_curve_rows(report),
        ("all attacks", robust, f"an upper bound; 95% interval {low} to {high}"),
        ("proved", report.certified_accuracy, "a lower bound"),
        ("false alarms", report.false_alarms, "clean images that are rejected"),
    ]
    print_table([(name, percent(share), note) for name, share, note in rows if share is not None])
    lines = [f"Found: {finding.summary}. Remedy: {finding.remedy}." for finding in report.findings]
    lines += [
        f"Sign: {c.name}. {c.evidence}"
        for c in (*report.checks, report.self_test, *report.controls)
        if c.fired
    ]
    lines += report.notes + ([f"The full report is {output / 'report.html'}"] if output else [])
    if lines:
        print("", *map(plain, lines), sep="\n")
