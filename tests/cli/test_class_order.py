"""How `preimage audit` lines a folder's classes and sizes up with a user's model."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import preimage
from preimage.cli.audit_inputs import read_for
from preimage.targets.kinds import open_target


def read(folder, names, classes=None, size=None, width=12):
    """The model's class k is a bright row k, and the folder `names[k]` shows that."""
    for row, name in enumerate(names):
        (folder / name).mkdir(exist_ok=True)
        image = np.zeros((12, width), np.uint8)
        image[row, (width - 12) // 2 :][:12] = 255
        Image.fromarray(image).save(folder / name / "a.png")
    layer = nn.Linear(144, len(names), bias=False)
    layer.weight.data = torch.eye(12)[: len(names)].repeat_interleave(12, 1)
    model = nn.Sequential(nn.Flatten(), layer)
    data = read_for(
        open_target(model),
        str(folder),
        split="test",
        classes=classes,
        size=size,
        limit=None,
        seed=0,
    )
    assert torch.equal(model(data.images).argmax(1), data.labels)
    return data


@pytest.mark.parametrize(
    "names",
    [["Ant", "Yak", "hen"], ["c1", "c10", "c2"], ["1", "10", "2"], sorted(map(str, range(12)))],
)
def test_two_possible_orders_are_refused_until_the_classes_are_named(names, tmp_path):
    with pytest.raises(preimage.Error, match=r"sorted\(\).*--classes"):
        read(tmp_path, names)
    read(tmp_path, names, ",".join(names))


@pytest.mark.parametrize("names", [["ant", "bee"], ["1", "2", "3"], list(map(str, range(12)))])
def test_one_possible_order_is_taken(names, tmp_path):
    read(tmp_path, names)


def test_a_size_crops_the_centre(tmp_path):
    assert read(tmp_path, "ab", size=(12, 12), width=24).images[0, 0, 0].min() == 1
