"""The iterative solvers and equation 7."""

import pytest
import torch
from torch import nn

import preimage
from preimage import FastSolver
from preimage.inversion.objective import PRIOR_WEIGHT


class LinearGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(0.2 * torch.randn(3, 4, 30))
        self.centres = nn.Parameter(torch.rand(3, 30))

    def forward(self, z, c):
        return (self.centres[c] + (z[:, None] @ self.slopes[c])[:, 0]).view(-1, 1, 5, 6)

    @torch.no_grad()
    def minimum(self, x, weight=PRIOR_WEIGHT):
        """Ridge regression, in closed form."""
        offsets = x.flatten(1)[:, None] - self.centres
        pulled = (self.slopes @ offsets[..., None])[..., 0]
        gram = self.slopes @ self.slopes.mT + weight * torch.eye(4)
        latents = torch.linalg.solve(gram, pulled[..., None])[..., 0]
        return offsets.square().sum(-1) - (latents * pulled).sum(-1), latents


class SmoothGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shift, self.last = nn.Linear(3, 16), nn.Embedding(2, 16), nn.Linear(16, 12)

    def forward(self, z, c):
        return self.last(torch.tanh(self.first(z) + self.shift(c))).sigmoid().view(-1, 3, 2, 2)


@pytest.fixture(scope="module")
def gan():
    return preimage.load("mnist-gan")


@pytest.mark.parametrize(("solver", "tolerance"), [("fast", 1e-4), ("paper", 5e-3)])
@pytest.mark.parametrize("beta", [0.5, 2])
def test_solvers_reach_a_linear_generators_minimum(solver, tolerance, beta):
    generator, x = LinearGenerator(), torch.rand(8, 1, 5, 6)
    found = preimage.wrap(generator, latent_size=4, classes=3, solver=solver, beta=beta).invert(x)
    losses, latents = generator.minimum(x, 0.98 * beta)
    torch.testing.assert_close(found.losses, losses, atol=tolerance, rtol=0)
    torch.testing.assert_close(found.latents, latents, atol=tolerance**0.5, rtol=0)


def test_the_paper_solver_is_torchs_rmsprop():
    generator, x = LinearGenerator(), torch.rand(1, 1, 5, 6)
    model = preimage.wrap(generator, latent_size=4, classes=3, solver="paper", steps=0, starts=1)
    z = model.invert(x).latents[0].requires_grad_()
    optimizer = torch.optim.RMSprop([z], 0.025)
    for _ in range(25):
        optimizer.zero_grad()
        ((generator(z, torch.arange(3)) - x).square().sum() + 0.49 * z.square().sum()).backward()
        optimizer.step()
    model.configure("paper", steps=25, starts=1)
    torch.testing.assert_close(model.invert(x).latents[0], z.detach(), atol=1e-4, rtol=0)


def test_the_gradient_matches_finite_differences_at_a_converged_solution():
    solver = FastSolver(steps=80, starts=3, hope=float("inf"))
    model = preimage.wrap(SmoothGenerator().double(), latent_size=3, classes=2, solver=solver)
    x = (0.1 + 0.8 * torch.rand(2, 3, 2, 2, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(model, x, eps=1e-5, atol=1e-6)


def test_every_class_keeps_the_gradient_of_equation_7(gan, digits):
    x = digits.images[:3].clone().requires_grad_()
    scores, found = gan(x), gan.invert(x)
    torch.testing.assert_close(scores.detach(), -found.losses)
    for label in range(10):
        (gradient,) = torch.autograd.grad(scores[:, label].sum(), x, retain_graph=True)
        torch.testing.assert_close(gradient, 2 * (found.images[:, label] - x.detach()))


@pytest.mark.parametrize("name", ["mnist-gan", "mnist", "mnist-linf"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_models_work_with_gradients_off(name, mode, digits):
    x = digits.images[:4]
    with mode():
        model = preimage.load(name)
        inside = model(x.clone())
    live = x.clone().requires_grad_()
    torch.testing.assert_close(inside, model(live).detach())
    assert torch.autograd.grad(model(live)[:, 0].sum(), live)[0].abs().sum() > 0


def test_an_answer_does_not_depend_on_its_neighbours(gan, digits):
    x, order = digits.images[:40], torch.randperm(40)
    together, alone = gan(x), torch.cat([gan(image[None]) for image in x])
    for other in (alone, gan(x[order])[order.argsort()]):
        assert torch.equal(other.argmax(1), together.argmax(1))
        torch.testing.assert_close(other.amax(1), together.amax(1), rtol=0.01, atol=0)


@pytest.mark.parametrize("noise", [0, 0.2])
def test_the_fast_solver_matches_the_papers(gan, digits, noise):
    x = (digits.images[:8] + noise * torch.randn(8, 1, 28, 28)).clamp(0, 1)
    fast, paper = gan(x), preimage.load("mnist-gan", solver="paper")(x)
    assert torch.equal(fast.argmax(1), paper.argmax(1))
    assert -fast.amax(1).mean() < -1.02 * paper.amax(1).mean()


def test_dropping_classes_changes_no_label_under_attack(gan, digits):
    x, y = digits.images[:60], digits.labels[:60]
    attacked = preimage.attacks.pgd(gan, x, y, "linf:0.25", steps=10, confidence=None)
    patient = preimage.load("mnist-gan", solver=FastSolver(hope=float("inf")))(attacked)
    chosen = patient.gather(1, gan(attacked).argmax(1, keepdim=True))[:, 0]
    torch.testing.assert_close(chosen, patient.amax(1), rtol=0.003, atol=0)


def test_new_weights_reach_the_fast_solver(digits):
    model, other = preimage.load("mnist-gan"), preimage.load("fashion-mnist-gan")
    model(digits.images[:2])
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(digits.images[:2]), other(digits.images[:2]))


def test_an_iterative_solver_proves_nothing(gan, digits):
    with pytest.raises(preimage.Error, match="proves nothing"):
        gan.certify(digits.images[:1], "l2:0.1")
    assert preimage.evaluate(gan, digits.sample(10), "l2:1").certified_accuracy is None


def test_a_generator_that_does_not_fit_is_named():
    with pytest.raises(preimage.Error, match=r"fails on z \[2, 9\]"):
        preimage.wrap(LinearGenerator(), latent_size=9, classes=3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ["mnist-gan", "mnist", "mnist-linf"])
def test_cuda_agrees_with_the_cpu(name, digits):
    x = digits.images[:50].cuda().requires_grad_()
    scores = preimage.load(name, device="cuda")(x)
    assert torch.equal(scores.argmax(1).cpu(), preimage.load(name)(digits.images[:50]).argmax(1))
    assert torch.autograd.grad(scores[:, 0].sum(), x)[0].isfinite().all()
