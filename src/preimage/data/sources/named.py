"""The data sets that are known by name, and their download."""

import gzip
import hashlib
import os
import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from preimage.errors import Error, first_line


@dataclass(frozen=True)
class NamedSet:
    url: str
    classes: tuple[str, ...]
    digits: bool
    checksums: dict[str, str]
    """MD5 of each file's content, after decompression: mirrors compress differently."""


def _files(*checksums: str) -> dict[str, str]:
    parts = [
        f"{s}-{kind}-ubyte" for s in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")
    ]
    return dict(zip(parts, checksums, strict=True))


NAMED_SETS = {
    "mnist": NamedSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        tuple("0123456789"),
        digits=True,
        checksums=_files(
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion-mnist": NamedSet(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
        digits=False,
        checksums=_files(
            "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "9018921c3c673c538a1fc5bad174d6f9",
            "8181f5470baa50b63fa0f6fddb340f0a",
            "15d484375f8d13e6eb1aabb0c3f46965",
        ),
    ),
}


def cache_folder() -> Path:
    import platformdirs

    return Path(
        os.environ.get("PREIMAGE_CACHE") or platformdirs.user_cache_path("preimage")
    ).expanduser()


def data_folder() -> Path:
    return Path(os.environ.get("PREIMAGE_DATA") or cache_folder()).expanduser()


def fetch(name: str, split: str) -> tuple[Path, Path]:
    """The image and label files of a split: checked, and downloaded first if they are missing."""
    named, prefix = NAMED_SETS[name], "train" if split == "train" else "t10k"
    paths = []
    for file in (f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"):
        plain = data_folder() / name / file
        path = plain if plain.is_file() else plain.with_suffix(".gz")
        if not path.exists():
            _download(named.url + path.name, path, named.checksums[file])
        elif not _matches(path, named.checksums[file]):
            raise Error(f"{path} fails its checksum: delete it, and it is downloaded again")
        paths.append(path)
    return paths[0], paths[1]


def _matches(path: Path, checksum: str) -> bool:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return hashlib.md5(file.read(), usedforsecurity=False).hexdigest() == checksum
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False
    except OSError as error:
        raise Error(f"cannot read {path}: {first_line(error)}") from error


def _download(url: str, path: Path, checksum: str) -> None:
    import pooch

    print(f"Downloading {url}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            pooch.HTTPDownloader(timeout=30)(url, str(draft), None)
            if not _matches(draft, checksum):
                raise Error(f"the download of {url} fails its checksum")
            draft.replace(path)
    except OSError as error:
        raise Error(
            f"cannot download {url} to {path.parent} ({first_line(error)}); "
            "put the file there yourself, or set PREIMAGE_DATA"
        ) from error
