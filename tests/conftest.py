import os
import sys

import pytest
import torch
from torch import nn

import preimage
from preimage.cli.app import main
from preimage.models.catalogue import BUNDLED

SAMPLES = BUNDLED / "samples"

# The tests are small, so they run side by side, and so do the processes that they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _seeded_and_isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PREIMAGE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def digits():
    return preimage.read(SAMPLES / "mnist.npz", "test")


@pytest.fixture(scope="session")
def training_digits():
    return preimage.read(SAMPLES / "mnist.npz", "train")


@pytest.fixture(scope="session")
def full_sets():
    if not os.environ.get("PREIMAGE_DATA"):
        pytest.skip("set PREIMAGE_DATA to run on the full data sets")
    return {name: preimage.read(name, "test") for name in ("mnist", "fashion-mnist")}


@pytest.fixture(scope="session")
def mnist():
    return preimage.load("mnist")


@pytest.fixture(scope="session")
def trained_net(training_digits):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(200):
        batch = torch.randint(len(training_digits), (64,))
        scores = net(training_digits.images[batch])
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, training_digits.labels[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return net.eval()


@pytest.fixture
def net(trained_net):
    """A small undefended network, which a test may change."""
    import copy

    return copy.deepcopy(trained_net)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process, and returns its status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["preimage", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
