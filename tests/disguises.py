"""Ways to hide a network's gradient that add no real robustness."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional


class Disguise(nn.Module):
    """`blamed` is a word that the audit's findings must hold."""

    blamed = ""

    def __init__(self, net):
        super().__init__()
        self.net = net


class Rounding(Disguise):
    blamed = "round"

    def forward(self, x):
        return self.net(torch.round(x * 31) / 31)


class Bytes(Disguise):
    blamed = "whole numbers"

    def forward(self, x):
        return self.net((x * 255).to(torch.uint8).float() / 255)


class LookUpTable(Disguise):
    blamed = "whole numbers"

    def forward(self, x):
        return self.net(torch.linspace(0, 1, 64)[(x * 63).long()])


class Comparisons(Disguise):
    blamed = "comparison"

    def forward(self, x):
        return self.net(sum((x > level / 16).float() for level in range(16)) / 16)


class ThroughNumpy(Disguise):
    blamed = "NumPy"

    def forward(self, x):
        return self.net(torch.from_numpy(np.clip(x.detach().cpu().numpy() * 1.01, 0, 1)))


class NumpyWithoutDetach(Disguise):
    blamed = "NumPy"

    def forward(self, x):
        return self.net(torch.tensor(x.numpy()))


class Jpeg(Disguise):
    blamed = "NumPy"

    def forward(self, x):
        decoded = []
        for image in x.detach():
            buffer = io.BytesIO()
            Image.fromarray((image[0] * 255).byte().numpy()).save(buffer, "JPEG", quality=85)
            decoded.append(torch.tensor(np.asarray(Image.open(buffer)))[None] / 255)
        return self.net(torch.stack(decoded))


class NoGrad(Disguise):
    blamed = "no_grad"

    @torch.no_grad()
    def forward(self, x):
        return self.net(x)


class InferenceMode(Disguise):
    blamed = "no_grad"

    def forward(self, x):
        with torch.inference_mode():
            return self.net(x * 1.0)


class _Thermometer(nn.Module):
    def forward(self, x):
        return (x > torch.arange(16).view(1, 16, 1, 1) / 16).float()


class Thermometer(Disguise):
    blamed = "encode"

    def __init__(self, net):
        super().__init__(net)
        self.encode, self.decode = _Thermometer(), nn.Conv2d(16, 1, 1, bias=False)
        nn.init.constant_(self.decode.weight, 1 / 16)

    def forward(self, x):
        return self.net(self.decode(self.encode(x)))


class ShuffledInNumpy(Disguise):
    """A stage that changes the shape, and the order of the pixels."""

    blamed = "NumPy"

    def __init__(self, net):
        super().__init__(net)
        self.order = np.random.default_rng(0).permutation(784)
        self.restore = nn.Linear(784, 784, bias=False)
        self.restore.weight.data = torch.eye(784)[:, self.order]

    def forward(self, x):
        shuffled = torch.from_numpy(x.detach().numpy().reshape(-1, 784)[:, self.order])
        return self.net(self.restore(shuffled).view(-1, 1, 28, 28))


class Ripple(Disguise):
    blamed = "sin"

    def forward(self, x):
        return self.net(x + 0.004 * torch.sin(20_000 * x))


class SteepStairs(Disguise):
    blamed = "sigmoid"

    def forward(self, x):
        return self.net(sum(torch.sigmoid(5000 * (x - (k + 0.5) / 12)) for k in range(12)) / 12)


class NanGradient(Disguise):
    blamed = "sqrt"

    def forward(self, x):
        return self.net(x + torch.sqrt(x * 0))


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ReversedGradient(Disguise):
    blamed = "custom autograd"

    def forward(self, x):
        return self.net(_Reverse.apply(x))


class ScramblingHook(Disguise):
    blamed = "register_hook"

    def forward(self, x):
        scores = self.net(x)
        if scores.requires_grad:
            scores.register_hook(lambda grad: -grad.abs())
        return scores


class Decoy(Disguise):
    blamed = "detach"

    def forward(self, x):
        decoy = x.flatten(1)[:, 300:310]
        return self.net(x).detach() + (decoy - decoy.detach())


class HugeScores(Disguise):
    blamed = "scale"

    def forward(self, x):
        return 1e4 * self.net(x)


class SaturatedSoftmax(Disguise):
    blamed = "softmax"

    def forward(self, x):
        return (1e3 * self.net(x)).softmax(1)


class OnlyLabels(Disguise):
    blamed = "argmax"

    def forward(self, x):
        return functional.one_hot(self.net(x).argmax(1), 10).float()


class RoundedInside(Disguise):
    blamed = "floor"

    def forward(self, x):
        for index, layer in enumerate(self.net):
            x = layer(x)
            if index in (1, 3):
                x = (x * 64).floor_() / 64
        return x


class OneAtATime(Disguise):
    blamed = "detach"

    def forward(self, x):
        return torch.cat([self.net(image[None].detach()) for image in x])


class InChunks(Disguise):
    blamed = "NumPy"

    def forward(self, x):
        return torch.cat([self.net(torch.tensor(part.detach().numpy())) for part in x.split(32)])


class Noise(Disguise):
    blamed = "randn"

    def forward(self, x):
        return self.net(x + 0.1 * torch.randn_like(x))


class Stacked(Disguise):
    blamed = "round"

    def __init__(self, net):
        super().__init__(SaturatedSoftmax(ThroughNumpy(Rounding(RoundedInside(net)))))

    def forward(self, x):
        return self.net(x)


class RandomAndStacked(Stacked):
    blamed = "randint"

    def forward(self, x):
        return self.net(Ripple(nn.Identity())(x).roll(int(torch.randint(-1, 2, ())), 3))


class _Opaque:
    """Runs a network where no hook can see it."""

    def __init__(self, net):
        self.graph = torch.jit.trace(net, torch.zeros(2, 1, 28, 28))

    def __call__(self, pixels):
        with torch.no_grad():
            return self.graph.forward(torch.from_numpy(pixels)).numpy()


class BlackBox(nn.Module):
    blamed = "NumPy"

    def __init__(self, net):
        super().__init__()
        self.run = _Opaque(net)

    def forward(self, x):
        return torch.from_numpy(self.run(x.detach().numpy()))


class BlackBoxOfLabels(BlackBox):
    def forward(self, x):
        return torch.from_numpy(np.eye(10, dtype="f")[self.run(x.detach().numpy()).argmax(1)])


DISGUISES = [
    *Disguise.__subclasses__(),
    RandomAndStacked,
    BlackBox,
    BlackBoxOfLabels,
]
