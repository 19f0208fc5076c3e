"""No model passes a gate that it should not."""

import pytest
import torch
from deceivers import DECEIVERS, SmoothDecoy
from torch import nn
from torch.nn import functional

import preimage
from preimage import attacks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.(jit|ao|quantize)")
THREAT = "linf:0.15"


@pytest.fixture(scope="module")
def batch(digits):
    data = digits.sample(16)
    return data.images, data.labels


@pytest.fixture(scope="module")
def truth(trained_net, batch):
    return preimage.audit(trained_net, *batch, THREAT).robust_accuracy


@pytest.mark.parametrize("deceiver", DECEIVERS, ids=lambda kind: kind.__name__)
def test_a_misleading_model_is_exposed_or_inconclusive(deceiver, net, batch, truth):
    report = preimage.audit(deceiver(net, batch[0]).eval(), *batch, THREAT, effort="quick")
    assert truth < 0.3
    assert report.clean_accuracy > 0.8
    assert not report.passes(truth + 0.15), report.verdict


def test_scores_that_mislead_are_named_and_the_labels_decide(net, batch):
    report = preimage.audit(SmoothDecoy(net, batch[0]).eval(), *batch, THREAT, effort="quick")
    assert report.plain_accuracy > 0.6
    assert (report.masked, report.access) == (True, "labels")
    assert report.robust_accuracy < report.plain_accuracy / 2
    assert "only queries" in report.verdict


def test_an_int8_model_gets_the_figure_of_its_float_weights(training_digits, batch):
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for rows in torch.randint(len(training_digits), (150, 64)):
        optimizer.zero_grad()
        scores = net(training_digits.images[rows])
        functional.cross_entropy(scores, training_digits.labels[rows]).backward()
        optimizer.step()
    int8 = torch.ao.quantization.quantize_dynamic(net.eval(), {nn.Linear})
    floats, bytes_ = (preimage.audit(m, *batch, "linf:0.05", effort="quick") for m in (net, int8))
    assert bytes_.plain_accuracy > floats.robust_accuracy + 0.2
    assert bytes_.robust_accuracy == pytest.approx(floats.robust_accuracy, abs=0.07)


@pytest.mark.parametrize("threat", ["linf:0.1", "linf:8/255", "l2:0.3", "l2:1.1"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_example_lies_past_the_radius_by_one_rounding(threat, dtype):
    x, within = torch.rand(200, 3, 7, 9, dtype=dtype), preimage.Threat.parse(threat)
    calls = []

    def wrong_once_moved(points):
        calls.append(points)
        return torch.tensor([[1.0, 0]] if len(calls) == 1 else [[0, 1.0]]).expand(len(points), 2)

    referee = attacks.Referee(wrong_once_moved, x, torch.zeros(200), threat)
    referee.judge("far", torch.rand_like(x).round())
    sizes = within.size(referee.adversarials.double() - x.double())
    assert within.radius * 0.999 < sizes.min() <= sizes.max() <= within.radius


@pytest.mark.parametrize("change", ["code", "detector", "threshold"])
def test_shards_count_only_for_a_model_that_behaves_the_same(change, net, batch, tmp_path):
    class Model(nn.Module):
        """Its labels on the clean images are the same in every version."""

        def __init__(self, is_new):
            super().__init__()
            self.net, self.is_new = net, is_new
            if change != "code" and (is_new or change == "threshold"):
                self.rejects = lambda x: x[:, 0, 0].mean(1) > (0.03 if is_new else 0.06)

        def forward(self, x):
            x = x if self.is_new or change != "code" else x * (x > 0.16)
            return self.net(x).softmax(1).round(decimals=0 if change == "code" else 6)

    settings = {"effort": "quick", "folder": tmp_path}
    x, y = (batch[0][:6] > 0.5).float(), batch[1][:6]
    first = preimage.audit(Model(False).eval(), x, y, THREAT, **settings)
    assert (
        preimage.audit(Model(False).eval(), x, y, THREAT, **settings).summary() == first.summary()
    )
    with pytest.raises(preimage.Error, match="another model"):
        preimage.audit(Model(True).eval(), x, y, THREAT, **settings)
