"""Two models of the hub on 20 photographs, each filed under the label that transformers gives it.

python benchmarks/hub_audits.py PHOTO_FOLDER [NAME...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import transformers
from timing import cli, print_machine

import preimage

NAMES = ["microsoft/resnet-50", "google/vit-base-patch16-224"]
COUNT = 20


def file_by_label(name: str, files: list[Path], folder: Path) -> None:
    pipeline = transformers.pipeline("image-classification", name)
    for file, (best,) in zip(files, pipeline(list(map(str, files)), top_k=1), strict=True):
        (place := folder / str(pipeline.model.config.label2id[best["label"]])).mkdir(exist_ok=True)
        shutil.copy(file, place)


if __name__ == "__main__":
    print_machine()
    every = sorted(Path(sys.argv[1]).rglob("*.jpg"))
    for name in sys.argv[2:] or NAMES:
        with tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as output:
            file_by_label(name, every[:: len(every) // COUNT][:COUNT], Path(photos))
            used = cli("audit", f"hf:{name}", photos, "--threat", "linf:4/255", "-o", output)
            report = preimage.load_report(output)
        print(
            f"{name}: {report.clean_accuracy:.0%} agree, {report.robust_accuracy:.0%} robust, "
            f"{report.status}, {report.queries} queries, {used.seconds:.0f} s, "
            f"{used.seconds * used.cores:.0f} s of CPU, {used.megabytes:.0f} MB",
            flush=True,
        )
