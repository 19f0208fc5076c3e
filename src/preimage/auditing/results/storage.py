"""A report's files."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from preimage.auditing.checks.check import Check
from preimage.auditing.gradients.findings import Finding
from preimage.auditing.results.report import FORMAT_VERSION, TENSORS, Outcome, Report
from preimage.errors import Error, first_line, require
from preimage.reports.pictures import as_picture
from preimage.runtime.files import (
    PathLike,
    Recogniser,
    check_replaceable,
    check_writable,
    head,
    is_own,
    writing,
)

_MARK = "An adversarial example from preimage"


def _holds_the_images(path: Path) -> bool:
    with safetensors.safe_open(path, "pt") as file:
        return set(file.keys()) == set(TENSORS)


_FILES: dict[str, Recogniser] = {
    "images.safetensors": _holds_the_images,
    "report.html": lambda path: b"<title>Audit of " in head(path) and b"#verdict {" in head(path),
    "report.json": lambda path: (
        {"format_version", "self_test"} <= set(json.loads(path.read_bytes()))
    ),
}


def picture_name(index: int) -> str:
    return f"adversarials/{index:05d}.png"


def part_folder(folder: Path, threat: str) -> Path:
    """Where the report for one of several threats goes."""
    return folder / re.sub(r"[^\w.+]", "-", threat)


def _is_picture(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info["Software"] == _MARK


def _own_pictures(folder: Path) -> set[Path]:
    """Those of earlier reports. Format 1 left them unmarked, and only listed them."""
    found = {path for path in folder.glob("adversarials/*.png") if is_own(path, _is_picture)}
    if is_own(folder / "report.json", _FILES["report.json"]):
        content = json.loads((folder / "report.json").read_bytes())
        listed = content["outcomes"] if content["format_version"] == 1 else ()
        found |= {folder / picture_name(int(o["index"])) for o in listed if o["png"]}
    return found


def check_folder(folder: Path, pictures: Iterable[int]) -> set[Path]:
    """Refuse if a report with those `pictures` would replace another's file. Returns our own."""
    own = _own_pictures(folder)
    for name, recogniser in _FILES.items():
        check_replaceable(folder / name, recogniser)
    for path in (folder / picture_name(index) for index in pictures):
        if os.path.lexists(path):
            check_replaceable(path, own.__contains__)
    check_writable(folder / "report.json", own=_FILES["report.json"])
    return own


def save_report(report: Report, place: PathLike) -> None:
    from preimage.reports.page import audit_page

    folder, summary = Path(place), report.summary()
    pictured = [outcome.index for outcome in report.outcomes if outcome.png]
    stale = check_folder(folder, pictured) - {folder / picture_name(index) for index in pictured}
    for part in report.parts:
        save_report(part, part_folder(folder, part.threat))
    page = audit_page(
        summary, report.originals.float().numpy(), report.adversarials.float().numpy()
    )
    mark = PngInfo()
    mark.add_text("Software", _MARK)
    for index in pictured:
        with writing(folder / picture_name(index), durable=False) as file:
            as_picture(report.eight_bit[index].numpy() / 255).save(file, "PNG", pnginfo=mark)
    tensors = {name: getattr(report, name).contiguous() for name in TENSORS}
    contents = [
        safetensors.torch.save(tensors),
        page.encode(errors="backslashreplace"),
        json.dumps(summary, indent=1).encode(),
    ]
    for (name, recogniser), content in zip(_FILES.items(), contents, strict=True):
        with writing(folder / name, recogniser) as file:
            file.write(content)
    for path in stale:
        path.unlink(missing_ok=True)


def remove_report(folder: Path) -> None:
    """Delete what `save_report` wrote, and nothing else."""
    files = [folder / name for name, own in _FILES.items() if is_own(folder / name, own)]
    for path in (*_own_pictures(folder), *files):
        path.unlink(missing_ok=True)


def load_report(folder: PathLike) -> Report:
    """Open a saved report, of any format version so far.

    Args:
        folder: What `Report.save` or `audit` wrote to.

    Returns:
        The report, with its images.

    Raises:
        Error: The folder holds no report, a damaged one, or one from a later version.
    """
    path = Path(folder) / "report.json"
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        require(version <= FORMAT_VERSION, f"{path} has format version {version}: upgrade preimage")
        content["findings"] = [
            Finding(**{k: v for k, v in finding.items() if k != "summary"})
            for finding in content["findings"]
        ]
        for name in ("checks", "controls"):
            content[name] = [Check(**check) for check in content.get(name, ())]
        content["self_test"] = Check(**content["self_test"])
        content["outcomes"] = [Outcome(**outcome) for outcome in content["outcomes"]]
        parts = [part_folder(path.parent, part["threat"]) for part in content.get("parts", ())]
        content["parts"] = list(map(load_report, parts))
        content |= safetensors.torch.load(path.with_name("images.safetensors").read_bytes())
        return Report(**content)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise Error(f"cannot open the report in {folder}: {first_line(error)}") from error
