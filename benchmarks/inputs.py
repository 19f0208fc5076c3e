"""Inputs for the benchmarks, made from the named sets."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

import preimage
from preimage.reports.pictures import as_picture


def triples(split: str, each: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`each` images `[N, 1, 28, 84]` of every number from 000 to 999, and their labels."""
    data, random = preimage.read("mnist", split), torch.Generator().manual_seed(0)
    labels, counts = torch.arange(1000).repeat(each), data.labels.bincount()
    digits = torch.stack([labels // 100, labels // 10 % 10, labels % 10])
    places = (torch.rand(digits.shape, generator=random) * counts[digits]).long()
    chosen = data.labels.argsort()[(counts.cumsum(0) - counts)[digits] + places]
    return torch.cat([data.images[row] for row in chosen], 3), labels


def tinted(split: str, count: int) -> preimage.Data:
    """A shape and a class count that nothing was tuned on: 3×20×44, and 30 classes."""
    data = preimage.read("fashion-mnist", split, size=(20, 44), limit=count)
    tints = torch.arange(len(data)) % 3
    colours = (0.4 + 0.6 * torch.eye(3))[tints, :, None, None]
    return preimage.read((data.images * colours, 3 * data.labels + tints))


def characters(count: int, seed: int) -> preimage.Data:
    """Ten characters on 32×32 pixels, each of a random size, place, colour and ground."""
    random, images = np.random.default_rng(seed), []
    for index in range(count):
        ground = random.integers(256, size=3)
        while np.abs((ink := random.integers(256, size=3)) - ground).sum() < 200:
            pass
        picture = Image.new("RGB", (32, 32), tuple(ground.tolist()))
        font = ImageFont.load_default(int(random.integers(16, 23)))
        place = tuple(random.integers(9, 24, 2).tolist())
        ImageDraw.Draw(picture).text(
            place, "ABEGKMRS47"[index % 10], tuple(ink.tolist()), font, "mm"
        )
        images.append(np.asarray(picture))
    return preimage.read((np.stack(images), np.arange(count) % 10))


def write_digits(folder: Path, count: int, photos: bool = False) -> Path:
    """MNIST test digits as small PNG files, or as 600×800 JPEG photos, in a folder a class."""
    data = preimage.read("mnist", "test")
    for index in range(count):
        pixels, label = data.images[index % len(data)].numpy(), int(data.labels[index % len(data)])
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        if photos:
            paper = Image.new("L", (600, 800), 230)
            paper.paste(as_picture(0.9 - 0.7 * pixels).resize((336, 336)), (90, 300))
            paper.convert("RGB").save(folder / f"{label}/{index}.jpg")
        else:
            as_picture(pixels).save(folder / f"{label}/{index}.png")
    return folder
