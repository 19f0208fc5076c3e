"""ONNX files, against onnxruntime and against the torch networks that they came from."""

import hashlib
import json
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from architectures import ARCHITECTURES, SHAPE, export, quantise
from conftest import SAMPLES
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import preimage
from preimage.shards.serialisation import pack, unpack
from preimage.targets.onnx.model import load_onnx

THREAT = "linf:0.08"
quick_audit = partial(preimage.audit, threat=THREAT, effort="quick")


class Around(nn.Module):
    def __init__(self, network, before=lambda x: x, after=lambda scores: scores):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, x):
        return self.after(self.network(self.before(x)))


@pytest.fixture(scope="module")
def few(digits):
    sample = digits.sample(24)
    return sample.images, sample.labels


@pytest.fixture(scope="module")
def reference(trained_net, few):
    report = quick_audit(trained_net, *few)
    assert 0.1 < report.robust_accuracy < report.clean_accuracy - 0.1
    return report


def settled(name):
    network = ARCHITECTURES[name]()
    for _ in range(20):
        network(torch.rand(8, *SHAPE))
    return network.eval()


def gradient(model, x):
    live = x.clone().requires_grad_()
    return torch.autograd.grad(model(live)[:, 0].sum(), live)[0].flatten()


def runtime_scores(path, x):
    session = onnxruntime.InferenceSession(path)
    return torch.cat([torch.tensor(session.run(None, {"images": i[None]})[0]) for i in x.numpy()])


def write_graph(path, nodes, shape, kind=TensorProto.FLOAT, weights=()):
    inputs = [helper.make_tensor_value_info("x", kind, shape)]
    outputs = [helper.make_tensor_value_info("y", kind, None)]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("free_batch", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_copy_has_the_gradient_of_the_original(name, free_batch, tmp_path):
    network, x = settled(name), torch.rand(5, *SHAPE)
    model = load_onnx(export(network, tmp_path / "m.onnx", x[:1], free_batch=free_batch))
    assert torch.allclose(model(x), network(x), atol=1e-4)
    assert torch.cosine_similarity(gradient(model, x), gradient(network, x), 0) > 0.999


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["resnet", "mobilenet", "vit"])
def test_a_quantised_graph_is_judged_by_onnxruntime_and_has_a_gradient(name, form, tmp_path):
    network, x = settled(name), torch.rand(8, *SHAPE)
    path = quantise(export(network, tmp_path / "m.onnx", x), form, x)
    model = load_onnx(path)
    assert torch.equal(model(x), runtime_scores(path, x))
    assert torch.cosine_similarity(gradient(model, x), gradient(network, x), 0) > 0.85


@pytest.mark.parametrize(
    ("example", "before"),
    [
        (torch.zeros(1, 1, 28, 28), lambda x: x),
        (torch.zeros(5, 784), lambda x: x.view(5, 1, 28, 28)),
        (torch.zeros(1, 28, 28, 1), lambda x: x.permute(0, 3, 1, 2)),
        (torch.zeros(1, 28, 28, dtype=torch.uint8), lambda x: x[:, None].float() / 255),
    ],
    ids=["batch of one", "flat batch of five", "channels last", "bytes"],
)
def test_each_layout_of_input_is_read(example, before, net, few, tmp_path):
    model = load_onnx(export(Around(net, before), tmp_path / "m.onnx", example, free_batch=False))
    x = few[0][:7]
    assert torch.allclose(model(x), net(x), atol=1e-3)
    assert torch.cosine_similarity(gradient(model, x), gradient(net, x), 0) > 0.99


@pytest.mark.parametrize(
    ("around", "is_masked"),
    [
        ({}, False),
        ({"after": lambda scores: (300 * scores).softmax(1)}, True),
        ({"before": lambda x: (255 * x).round() / 255}, True),
    ],
    ids=["plain", "saturated", "rounded"],
)
def test_the_audit_is_as_strong_as_on_the_original(
    around, is_masked, net, few, reference, tmp_path
):
    path = export(Around(net, **around), tmp_path / "m.onnx", few[0][:1], free_batch=False)
    report = quick_audit(path, *few)
    assert (report.status, report.access, report.masked) == ("complete", "gradients", is_masked)
    assert report.robust_accuracy == pytest.approx(reference.robust_accuracy, abs=0.05)
    assert report.provenance["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    broken = [outcome.index for outcome in report.outcomes if outcome.outcome == "broken"]
    assert (runtime_scores(path, report.adversarials[broken]).argmax(1) != few[1][broken]).all()


def test_an_operator_with_no_copy_is_named_and_queries_go_on(net, few, reference, tmp_path):
    network = Around(net, after=lambda scores: (scores / 50).atan())
    x, y = few[0][:8], few[1][:8]
    report = quick_audit(str(export(network, tmp_path / "m.onnx", x)), x, y, queries=1500)
    assert "Atan" in report.notes[0]
    assert report.access == "scores"
    assert report.robust_accuracy < report.clean_accuracy


def test_an_audit_resumes_only_with_the_same_file(net, few, tmp_path):
    path, folder = export(net, tmp_path / "m.onnx", few[0]), tmp_path / "report"
    audit = partial(quick_audit, path, *few, threat="linf:0.3", folder=folder, shard_size=12)
    first = audit()
    (folder / "shards/000001.safetensors").unlink()
    assert audit().summary() == first.summary()
    net[-1].bias.data[0] += 1
    export(net, path, few[0])
    with pytest.raises(preimage.Error, match="another model"):
        audit()


def test_a_worker_needs_no_file(net, few, tmp_path):
    packed = pack(load_onnx(path := export(net, tmp_path / "m.onnx", few[0])))
    path.unlink()
    assert torch.allclose(gradient(unpack(packed), few[0]), gradient(net, few[0]), atol=1e-4)


def test_the_command_fits_the_pictures_to_the_graph(cli, net, tmp_path):
    network = Around(net, lambda x: x[:, :1, ::2, ::2])
    path = export(network, tmp_path / "m.onnx", torch.zeros(1, 3, 56, 56))
    status, out, err = cli("audit", path, SAMPLES / "mnist", "--threat", "linf:0.4", "--json")
    assert status == 0, err
    assert json.loads(out)["clean_accuracy"] >= 0.6
    assert json.loads(out)["robust_accuracy"] == 0


def pointing_at(location, path):
    weight = numpy_helper.from_array(np.ones((16, 2), "f4"), "w")
    onnx.external_data_helper.set_external_data(weight, location, 0, 128)
    weight.ClearField("raw_data")
    return write_graph(path, [helper.make_node("MatMul", "xw", "y")], [1, 16], weights=[weight])


def through_a_link(path):
    (path.parent / "link").symlink_to(path.parent.parent / "other")
    pointing_at("link", path)


def asking_for_a_huge_tensor(path):
    sides = numpy_helper.from_array(np.array([2**20, 2**20]), "s")
    nodes = [helper.make_node("ConstantOfShape", "s", "c"), helper.make_node("Add", "xc", "y")]
    write_graph(path, nodes, [1, 1, 1, 1], weights=[sides])


def sparse_file(path):
    with path.open("wb") as file:
        file.truncate(3 * 2**30)


def identity(shape, kind=TensorProto.FLOAT):
    return lambda path: write_graph(path, [helper.make_node("Identity", "x", "y")], shape, kind)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(identity([1, 16])(path).read_bytes()[:30]), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (sparse_file, "limit of 2 GB"),
        (asking_for_a_huge_tensor, "the limit is"),
        (identity([1, 128], TensorProto.INT64), "not images"),
        (identity([1, 4]), "not images"),
        (identity([1, 1, 28, 28]), "no classifier"),
        (partial(pointing_at, "../other"), "outside its folder"),
        (lambda path: pointing_at(str(path.parent.parent / "other"), path), "outside its folder"),
        (through_a_link, "outside its folder"),
        (partial(pointing_at, "absent"), "not beside it"),
    ],
)
def test_a_bad_file_gets_one_line(write, cause, cli, tmp_path):
    (tmp_path / "other").write_bytes(bytes(128))
    (tmp_path / "model").mkdir()
    write(path := tmp_path / "model/m.onnx")
    status, out, err = cli("audit", path, SAMPLES / "mnist", "--threat", THREAT)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_weights_beside_the_file_are_read(tmp_path):
    np.full((16, 2), 2, "f4").tofile(tmp_path / "weights")
    model = load_onnx(pointing_at("weights", tmp_path / "m.onnx"))
    assert model(torch.ones(1, 1, 4, 4)).tolist() == [[32, 32]]
