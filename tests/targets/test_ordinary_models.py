"""Models as people have them get the figure that is known to be right."""

import numpy as np
import pytest
import torch
from linear import halfway, problem
from torch import nn

import preimage


class Called(nn.Module):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call
        self.eval()

    def forward(self, x):
        return self.call(self.net, x)


def gap(net, x):
    return net(x)[:, 1] - net(x)[:, 0]


def only_four(net, x):
    return net(x.view(4, 3, 5, 6))


def exported(net):
    return torch.export.export(net, (torch.rand(2, 3, 5, 6),)).module()


FORMS = {
    "one logit": lambda net: Called(net, gap),
    "one probability": lambda net: Called(net, lambda net, x: gap(net, x).sigmoid()[:, None]),
    "features first": lambda net: Called(net, lambda net, x: (x.flatten(1), None, net(x))),
    "a dictionary": lambda net: Called(net, lambda net, x: {"map": x, "out": net(x)}),
    "squeezed": lambda net: Called(net, lambda net, x: net(x).squeeze().log_softmax(-1)),
    "pooled": lambda net: Called(net, lambda net, x: net(x)[:, :, None, None]),
    "a fixed batch": lambda net: Called(net, only_four),
    "float64": lambda net: net.double(),
    "float16": lambda net: net.half(),
    "exported": exported,
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_model_gets_the_known_figure(form):
    net, x, y = problem(classes=2)
    threat = halfway(net, x, y, "linf")
    report = preimage.audit(FORMS[form](net), x, y, threat, effort="quick")
    assert (report.status, report.clean_accuracy, report.robust_accuracy) == ("complete", 1, 0.5)
    assert (report.masked, report.findings) == (False, [])


def test_bfloat16_weights_are_audited():
    net, x, y = problem(classes=2)
    report = preimage.audit(net.bfloat16(), x, y, "linf:0.2", effort="quick")
    assert (report.clean_accuracy > 0.8, report.robust_accuracy) == (True, 0)


@pytest.mark.parametrize("shape", [(1, 1, 7), (5, 2, 2), (3, 17, 4)])
def test_any_shape_and_memory_layout(shape):
    net, x, y = problem(shape=shape)
    strided = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    model = Called(net, lambda net, x: net[1](x.view(len(x), -1)))
    assert preimage.audit(model, strided, y, halfway(net, x, y, "l2")).robust_accuracy == 0.5


def test_two_heads_that_disagree_are_refused():
    net, x, y = problem()
    model = Called(
        net,
        lambda net, x: (
            net(x),
            net(x) + 1e3 * (x.std((1, 2, 3)) < 0.07)[:, None] * torch.eye(4)[0],
        ),
    )
    with pytest.raises(preimage.Error, match="return only the one that decides"):
        preimage.audit(model, x, y, "l2:0.1")


def test_a_tie_goes_to_the_first_class_as_argmax_has_it():
    net, x, _ = problem()
    model = Called(net, lambda net, x: 0 * net(x))
    report = preimage.audit(model, x, torch.arange(12) % 2, "linf:0.1", effort="quick", queries=500)
    assert report.clean_accuracy == report.robust_accuracy == 0.5


def test_mean_and_std_leave_the_radius_on_pixels():
    net, x, y = problem()
    mean, std = torch.tensor([0.1, 0.5, 0.3]), torch.tensor([0.2, 2, 0.5])
    model = Called(net, lambda net, x: net(x * std.view(3, 1, 1) + mean.view(3, 1, 1)))
    threat = halfway(net, x, y, "l2")
    report = preimage.audit(model, x, y, threat, mean=mean.tolist(), std=std.tolist())
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0.5)
    with pytest.raises(preimage.Error, match="each of the 3 channels"):
        preimage.audit(model, x, y, threat, mean=[0.5, 0.5])


IMAGENET = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
MISHAPS = {
    "ImageNet": lambda net, x: net(x * torch.tensor(IMAGENET[1]) + torch.tensor(IMAGENET[0])),
    "0 to 255": lambda net, x: net(x / 255),
    "BGR": lambda net, x: net(x.flip(1)),
    "class order": lambda net, x: net(x)[:, [3, 0, 5, 1, 9, 2, 4, 6, 7, 8]],
}


@pytest.mark.parametrize("cause", MISHAPS)
def test_the_cause_of_accuracy_near_chance_is_named(cause):
    net, x, y = problem(classes=10, count=100)
    model = Called(net, MISHAPS[cause])
    is_lost = model(x).argmax(1) != y
    report = preimage.audit(model, x[is_lost], y[is_lost], "linf:0", effort="quick")
    assert report.verdict.startswith("Clean accuracy is near chance")
    assert cause in report.verdict.partition("rises to")[2]
