"""`compare`: several reports as one table and plot."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from preimage.auditing.results import pairing
from preimage.auditing.results.report import Report
from preimage.auditing.results.storage import load_report
from preimage.errors import Error, require
from preimage.reports import tables
from preimage.reports.method import units
from preimage.runtime.files import PathLike

FORMATS = ("table", "markdown", "csv", "latex")


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Entry:
    name: str
    report: Report
    result: Estimate
    """The robust accuracy; for an audit with no radius, the median least distance."""
    rank: int | None
    """None for an audit that is not complete."""
    shared: int
    """The images that it shares with the first entry, if both are ranked."""
    p_value: float | None
    """Of a paired test against the first entry, on those images."""


@dataclass(frozen=True)
class Comparison:
    """Audits of one threat on the same data, ranked."""

    entries: list[Entry]
    """The most robust first."""

    def __str__(self) -> str:
        return self.table()

    def table(self, format: str = "table") -> str:
        """The comparison as text.

        Args:
            format: `table` for a terminal, `markdown`, `latex`, or `csv` with unrounded numbers.

        Returns:
            The table. In all formats but CSV, lines that explain it follow.

        Raises:
            Error: The format is unknown.
        """
        require(format in FORMATS, f"unknown format {format!r}: use {', '.join(FORMATS)}")
        records = [_numbers(e) if format == "csv" else _cells(e) for e in self.entries]
        columns = [c for c in records[0] if format == "csv" or any(r[c] for r in records)]
        rows: tables.Rows = [
            columns,
            *([record[column] for column in columns] for record in records),
        ]
        if format == "csv":
            return tables.as_csv(rows)
        render, escape = {
            "table": (tables.as_text, tables.plain),
            "markdown": (tables.as_markdown, tables.markdown_text),
            "latex": (tables.as_latex, tables.latex_text),
        }[format]
        return "\n".join([render(rows), *map(escape, self._notes()), ""])

    def plot(self, path: PathLike) -> None:
        """Draw each result with its interval, and the curves of accuracy against the radius.

        Args:
            path: A .png, .svg, .pdf or .jpg file. It replaces only an earlier plot.

        Raises:
            Error: The file cannot be written.
        """
        from preimage.reports.comparison_plot import Series, comparison_figure
        from preimage.reports.figures import save_figure

        first = self.entries[0].report
        series = [
            Series(
                entry.name if entry.rank else f"{entry.name} ({entry.report.status})",
                [entry.result, *(_result(entry.report.by_threat[p.threat]) for p in first.parts)],
                entry.report.curve,
            )
            for entry in self.entries
            if entry.report.finished
        ]
        threats = ["all"] * bool(first.parts) + list(first.by_threat)
        save_figure(comparison_figure(series, threats, first.has_radius), path)

    def _notes(self) -> list[str]:
        reports = [entry.report for entry in self.entries]
        first, ranked = reports[0], [entry for entry in self.entries if entry.rank]
        figure = "Robust accuracy" if first.has_radius else "The median least distance"
        aim = f"class {first.target}" if isinstance(first.target, int) else "a class for each image"
        aim = "" if first.target is None else f", toward {aim}"
        notes = [
            f"{figure} is an upper bound, shown with its 95% interval. The threat is "
            f"{first.threat}{aim}.",
            units(first.threat),
        ]
        if not first.has_radius:
            notes.append("An image that is already wrong has the distance 0.")
        if any(entry.shared for entry in ranked):
            notes.append("p is from a paired test against the first row, on their shared images.")
        if not all(entry.shared for entry in ranked[1:]):
            notes.append("A row that shares no image with the first has no paired test.")
        if len(ranked) < len(reports):
            notes.append("An audit that is not complete has no rank: the truth may be far lower.")
        efforts = {(r.provenance["settings"]["effort"], r.access or "gradients") for r in reports}
        if len(efforts) > 1:
            notes.append(
                "The audits differ in effort or access, and a weaker one flatters a model."
            )
        return notes


def compare(reports: Iterable[Report | PathLike] | Mapping[str, Report | PathLike]) -> Comparison:
    """Rank audits of the same threat on the same data.

    Args:
        reports: Reports, or the folders that they were saved in. A mapping gives each a name.

    Returns:
        The comparison. Print it, or use its `table`, `plot` and `entries`.

    Raises:
        Error: A report cannot be opened, or two differ in their threats, targets or data.
    """
    require(not isinstance(reports, Report | str | os.PathLike), "compare takes a list of reports")
    named = _named(reports)
    for (name, first), (other, second) in combinations(named, 2):
        cause = _difference_in_threat(first, second) or pairing.difference_in_data(first, second)
        require(not cause, f"cannot compare {name} with {other}: {cause}")
    named.sort(key=lambda pair: (pair[1].status != "complete", -_result(pair[1]).value))
    best, entries = named[0][1], []
    for place, (name, report) in enumerate(named):
        result, is_ranked = _result(report), report.status == "complete"
        rank = 1 + sum(_result(better).value > result.value for _, better in named[:place])
        pairs = pairing.shared_images(best, report) if place and is_ranked else []
        p_value = _p_value(best, report, pairs) if pairs else None
        entries.append(
            Entry(name, report, result, rank if is_ranked else None, len(pairs), p_value)
        )
    return Comparison(entries)


def _named(given: Iterable[Report | PathLike]) -> list[tuple[str, Report]]:
    """By the model's name. Where that is repeated, by the folder or the position too."""
    sources = list(given.values() if isinstance(given, Mapping) else given)
    require(sources, "there are no reports to compare")
    reports = [_opened(source) for source in sources]
    if isinstance(given, Mapping):
        return list(zip(map(str, given), reports, strict=True))
    names = [report.name or report.provenance["model"] for report in reports]
    places = [n + 1 if isinstance(source, Report) else source for n, source in enumerate(sources)]
    return [
        (name if names.count(name) == 1 else f"{name} ({place})", report)
        for name, place, report in zip(names, places, reports, strict=True)
    ]


def _opened(source: Report | PathLike) -> Report:
    if isinstance(source, Report):
        return source
    if not isinstance(source, str | os.PathLike):
        raise Error(f"compare takes reports or their folders, not {type(source).__name__}")
    path = Path(source).expanduser()
    return load_report(path.parent if path.name in ("report.json", "report.html") else path)


def _difference_in_threat(first: Report, second: Report) -> str | None:
    if first.by_threat.keys() != second.by_threat.keys():
        return f"their threats are {first.threat} and {second.threat}"
    return None if first.target == second.target else "their target classes differ"


def _per_image(report: Report) -> list[float]:
    if report.has_radius:
        return [outcome.accuracy or 0.0 for outcome in report.outcomes]
    return report.distances.tolist()


def _result(report: Report) -> Estimate:
    if report.has_radius:
        return Estimate(report.robust_accuracy, *report.robust_interval)
    distances = report.distances
    return Estimate(*pairing.median_with_interval(distances[~distances.isnan()].tolist()))


def _p_value(best: Report, report: Report, pairs: list[tuple[int, int]]) -> float:
    ours, theirs = _per_image(best), _per_image(report)
    are_means = best.has_radius and max(best.draws, report.draws) > 1
    return pairing.paired_p_value(
        [ours[i] for i, _ in pairs], [theirs[j] for _, j in pairs], are_means
    )


def _figures(entry: Entry) -> dict[str, Estimate]:
    parts = {part.threat: _result(part) for part in entry.report.parts}
    name = "robust to all" if parts else "robust" if entry.report.has_radius else "median distance"
    return parts | {name: entry.result}


def _numbers(entry: Entry) -> dict[str, object]:
    report = entry.report
    record: dict[str, object] = {"rank": entry.rank, "model": entry.name, "threat": report.threat}
    record |= {"images": report.finished, "clean": report.clean_accuracy}
    for name, estimate in _figures(entry).items():
        record |= zip((name, f"{name} low", f"{name} high"), estimate, strict=True)
    record |= {"proved": report.certified_accuracy, "shared": entry.shared, "p": entry.p_value}
    return record | {"status": report.status, "access": report.access, "masked": report.masked}


def _cells(entry: Entry) -> dict[str, object]:
    report, proved, p = entry.report, entry.report.certified_accuracy, entry.p_value
    form = "{:.1%} ({:.1%}–{:.1%})" if report.has_radius else "{:.3g} ({:.3g}–{:.3g})"
    remarks = {
        report.status: not entry.rank,
        f"had only {report.access}": report.access not in (None, "gradients"),
        "gradient masking": report.masked,
        f"{entry.shared:,} shared images": 0 < entry.shared < 0.99 * report.finished,
        f"proved with confidence {report.confidence}": (report.confidence or 1) < 1,
    }
    return {
        "rank": entry.rank or "",
        "model": entry.name,
        "images": f"{report.finished:,}",
        "clean": f"{report.clean_accuracy:.1%}" if report.finished else "",
        **{name: form.format(*e) if report.finished else "" for name, e in _figures(entry).items()},
        "proved": "" if proved is None else f"{proved:.1%}",
        "p": "" if p is None else f"{p:.2g}" if p >= 1e-4 else "<0.0001",
        "remarks": ", ".join(remark for remark, applies in remarks.items() if applies),
    }
