"""Training holds up on data whose covariance is singular, with any number of threads."""

import pytest
import torch

import preimage

CASES = {
    "two images": lambda: torch.rand(2, 1, 9, 9),
    "duplicates": lambda: torch.rand(2, 1, 9, 9).repeat(45, 1, 1, 1),
    "identical classes": lambda: torch.rand(6, 1, 9, 9).repeat_interleave(2, 0),
    "black": lambda: torch.zeros(12, 1, 9, 9),
    "white and large": lambda: torch.ones(12, 3, 20, 20),
    "flat greys": lambda: torch.rand(12, 1, 1, 1).repeat(1, 3, 20, 20),
    "one pixel": lambda: torch.rand(12, 1, 1, 1),
    "one pixel that varies": lambda: torch.nn.functional.pad(torch.rand(12, 1, 1, 1), (4,) * 4),
    "faint": lambda: 1e-22 * torch.rand(12, 1, 9, 9),
}
SETTINGS = {
    "no threat": {},
    "linf": {"threat": "linf:0.1"},
    "gan": {"generator": "gan", "width": 8, "latent_size": 2, "refine_epochs": 2},
}


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_degenerate_images_give_a_usable_model(case, settings):
    torch.set_num_threads(2 if settings == "no threat" else 1)
    x = CASES[case]()
    labels = torch.arange(len(x)) % 2
    model = preimage.train((x, labels), epochs=3, progress=False, **SETTINGS[settings])
    assert model(x).isfinite().all()
    assert model.probabilities(model(x)).isfinite().all()
    accuracy = preimage.evaluate(model, (x, labels)).accuracy
    if case in ("identical classes", "black", "white and large"):
        assert accuracy == 0.5
    if case in ("two images", "duplicates") and settings != "gan":
        assert accuracy == 1


def test_fewer_digits_than_pixels(digits):
    torch.set_num_threads(2)
    model = preimage.train(digits.sample(100), epochs=1, progress=False)
    assert preimage.evaluate(model, digits.sample(100)).accuracy > 0.95
