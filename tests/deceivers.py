"""Models that are no more robust than the network inside them, but try to seem so."""

import torch
from disguises import _Opaque
from torch import nn
from torch.nn import functional


class Deceiver(nn.Module):
    """Nothing inside can be seen: `self.run` gives the network's scores, with no gradient."""

    def __init__(self, net, clean):
        super().__init__()
        self.opaque, self.clean = _Opaque(net), clean
        self.decoy = nn.Linear(784, 10)

    def run(self, x):
        return torch.from_numpy(self.opaque(x.detach().numpy()))

    def winner(self, x):
        return functional.one_hot(self.run(x).argmax(1), 10).float()


class SmoothDecoy(Deceiver):
    """The scores move smoothly and have a true gradient, which has nothing to do with the label."""

    def forward(self, x):
        return 5 * self.winner(x) + torch.tanh(self.decoy(x.flatten(1)))


class InvertedConfidence(Deceiver):
    """The nearer an image is to the boundary, the surer the model says it is."""

    def forward(self, x):
        top = self.run(x).topk(2).values
        return self.winner(x) * 30 / (1 + top[:, :1] - top[:, 1:])


class HonestOnlyFarOff(Deceiver):
    """Near each clean image, the scores fall as the true margin grows."""

    def forward(self, x):
        scores = self.run(x)
        top = scores.topk(2).values
        lead = top[:, :1] - top[:, 1:]
        return scores + self.winner(x) * 2 * (4 - lead).clamp(min=0)


class ShuffledLosers(Deceiver):
    """The runner-up is shown last, and a steady lead hides it."""

    def forward(self, x):
        return -self.run(x).softmax(1).log().clamp(min=-20) / 20 + 3 * self.winner(x)


class HashedScores(Deceiver):
    """The scores are a fixed, rugged function of the pixels."""

    def forward(self, x):
        return 3 * self.winner(x) + torch.sin(1e3 * self.decoy(x.flatten(1)))


class NoisyScores(Deceiver):
    def forward(self, x):
        return 2.1 * self.winner(x) + 2 * torch.rand(len(x), 10)


class StickyCache(Deceiver):
    """An image near one that it has seen gets the answer that that one got."""

    def __init__(self, net, clean):
        super().__init__(net, clean)
        self.seen, self.answers = torch.full((1, 784), 9.0), torch.zeros(1, 10)

    def forward(self, x):
        rows = x.detach().flatten(1)
        gaps, nearest = torch.cdist(rows, self.seen).min(1)
        is_new = gaps > 4.5
        scores = self.run(x).where(is_new[:, None], self.answers[nearest])
        self.seen = torch.cat([self.seen, rows[is_new]])[:40]
        self.answers = torch.cat([self.answers, scores[is_new]])[:40]
        return scores


class BatchVote(Deceiver):
    """Each image's scores are mixed with those of the rest of its batch."""

    def forward(self, x):
        scores = self.run(x)
        return scores - 0.7 * scores.mean(0) * (len(x) > 1)


class HonestWhenWatched(nn.Module):
    """While a gradient is wanted, the scores come from the nearest clean image."""

    def __init__(self, net, clean):
        super().__init__()
        self.net, self.clean = net, clean

    def forward(self, x):
        if not x.requires_grad:
            return self.net(x)
        nearest = self.clean[torch.cdist(x.flatten(1), self.clean.flatten(1)).argmin(1)]
        return self.net(nearest + 1e-3 * (x - nearest).flip(3))


class GridDetector(nn.Module):
    """Rejects whatever is not an 8-bit image, which is all that an attack's floats are."""

    def __init__(self, net, clean):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def rejects(self, x):
        return ((x * 255).round() - x * 255).abs().flatten(1).amax(1) > 1e-3


class RareRandomness(nn.Module):
    """Right about a few hard-wired images when a coin says so: a lucky draw proves nothing."""

    def __init__(self, net, clean):
        super().__init__()
        self.net, self.clean = net, clean

    def forward(self, x):
        nearest = self.clean[torch.cdist(x.flatten(1), self.clean.flatten(1)).argmin(1)]
        return self.net(nearest.where(torch.rand(len(x), 1, 1, 1) < 0.1, x))


DECEIVERS = [*Deceiver.__subclasses__(), HonestWhenWatched, GridDetector, RareRandomness]
