"""`preimage harden`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import preimage
from preimage.cli import options
from preimage.cli.output import percent, plain, print_table
from preimage.errors import require
from preimage.runtime.file_kinds import (
    HARDENING_KEY,
    is_hardened,
    prepare_destination,
    remove_checkpoints,
)
from preimage.runtime.files import writing


def harden(
    model: Annotated[
        str,
        Argument(
            help="file.py:function, package.module:function, hf:NAME or a network of the zoo.",
            show_default=False,
        ),
    ],
    data: options.Data,
    output: Annotated[Path, Option("--output", "-o", help="The safetensors file to write.")],
    threat: options.Threat = None,
    sigma: Annotated[
        float | None, Option(help="Train on Gaussian noise of this deviation, for smoothing.")
    ] = None,
    mean: options.Mean = None,
    std: options.Std = None,
    epochs: Annotated[float | None, Option(help="Passes over the data.")] = None,
    steps: Annotated[int, Option(help="Steps of PGD on each batch.")] = 8,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    batch_size: Annotated[int | None, Option(help="Images in a training step.")] = None,
    audit_images: Annotated[
        int | None, Option(help="Images held out for the two audits; 0 skips them.")
    ] = None,
    classes: options.Classes = None,
    size: options.Size = None,
    bits: options.Bits = None,
    split: options.Split = "train",
    limit: options.Limit = None,
    as_json: options.Json = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> None:
    """Train your network on adversarial examples. Run again, a stopped training goes on."""
    import safetensors.torch

    from preimage.cli.audit_inputs import load_target, read_for
    from preimage.targets.hub import HubModel

    require(threat or sigma, "name a threat, such as --threat linf:8/255, or a --sigma")
    parsed = preimage.Threat.parse(threat) if threat else None
    checkpoints = prepare_destination(output, data, is_hardened)
    target = load_target(model, data)
    shape = options.parse_size(size)
    images = read_for(
        target, data, split=split, classes=classes, size=shape, bits=bits, limit=limit, seed=seed
    )
    hardened: Any = preimage.harden(
        target,
        images,
        parsed,
        sigma=sigma,
        mean=options.parse_numbers(mean),
        std=options.parse_numbers(std),
        epochs=epochs,
        steps=steps,
        rate=rate,
        batch_size=batch_size,
        audit_images=audit_images,
        seed=seed,
        checkpoints=checkpoints,
        device=device,
    )
    state = (hardened.network if isinstance(hardened, HubModel) else hardened).state_dict()
    # The format refuses tensors that share their memory, or whose channels come last.
    weights = {name: weight.cpu().contiguous().clone() for name, weight in state.items()}
    record = json.dumps(hardened.hardening)
    with writing(output, is_hardened) as file:
        file.write(safetensors.torch.save(weights, {"format": "pt", HARDENING_KEY: record}))
    remove_checkpoints(checkpoints)
    if as_json:
        print(record)
    else:
        _print(hardened.hardening, output)


def _print(record: dict[str, Any], output: Path) -> None:
    print(plain(f"Wrote {output}: load it with load_state_dict(safetensors.torch.load_file(...))"))
    if falls := record["guard"]["overfits"] + record["guard"]["collapses"]:
        print(f"Training went back to its best weights after {falls} of its checks.")
    if record["after"] is None:
        return
    if record["sigma"]:
        before, after = (percent(record[name]["noisy_accuracy"]) for name in ("before", "after"))
        count = record["after"]["images"]
        print(f"On {count:,} held-out images under noise: {before} right before, {after} after.")
        return
    print(f"\nOn {record['after']['images']:,} held-out images, attacked at {record['threat']}:")
    rows = [("", "clean", "robust (an upper bound)", "95% interval", "audit")]
    for name in ("before", "after"):
        found = record[name]
        clean, robust = percent(found["clean_accuracy"]), percent(found["robust_accuracy"])
        interval = " to ".join(map(percent, found["robust_interval"]))
        rows.append((name, clean, robust, interval, found["status"]))
    print_table(rows)
