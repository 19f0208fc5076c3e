"""What changes on a GPU."""

import pytest
import torch
from disguises import Rounding

import preimage

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("name", ["mnist", "mnist-linf", "mnist-gan"])
def test_labels_and_gradients_match_the_cpu(name, digits):
    model, x = preimage.load(name, device="cuda"), digits.images.cuda().requires_grad_()
    scores = model(x)
    assert (scores.argmax(1).cpu() == preimage.load(name)(digits.images).argmax(1)).sum() >= 298
    assert torch.autograd.grad(scores.amax(1).sum(), x)[0].flatten(1).any(1).all()


def test_tf32_and_autocast_do_not_reach_a_proof(mnist, digits, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda"):
        radii = preimage.load("mnist", device="cuda").radius(digits.images.cuda())
    torch.testing.assert_close(radii.cpu(), mnist.radius(digits.images), atol=5e-3, rtol=0)


def test_training_and_auditing(net, digits, training_digits):
    model = preimage.train(training_digits, "l2:1", device="cuda")
    assert preimage.evaluate(model, digits).accuracy > 0.85
    report = preimage.audit(Rounding(net), digits.images, digits.labels, "linf:0.3", device="cuda")
    assert (report.masked, report.robust_accuracy <= 0.02) == (True, True)
    assert next(net.parameters()).is_cpu
