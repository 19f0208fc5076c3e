"""ONNX files and the scikit-learn estimator."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import SAMPLES
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

import preimage
from preimage.models.calibration import fit_temperature


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    parts = [session.run(None, {"images": part.numpy()}) for part in x.split(333)]
    metadata = session.get_modelmeta().custom_metadata_map
    return *map(np.concatenate, zip(*parts, strict=True)), metadata


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist-linf"])
def test_onnx_gives_the_same_labels_on_the_whole_test_set(name, full_sets, cli, tmp_path):
    model, x = preimage.load(name), full_sets[name.removesuffix("-linf")].images
    x = torch.cat([x, torch.rand(1, 1, 28, 28)])
    assert cli("export", name, "-o", tmp_path / "m.onnx")[0] == 0
    scores, labels, unfamiliar, metadata = run_onnx(tmp_path / "m.onnx", x)
    np.testing.assert_allclose(scores, expected := model(x), atol=2e-3)
    assert np.array_equal(labels, expected.argmax(1))
    assert np.array_equal(unfamiliar, model.is_unfamiliar(x))
    assert unfamiliar[-1]
    assert json.loads(metadata["classes"]) == model.classes
    assert json.loads(metadata["unfamiliar_above"]) == model.unfamiliar_above
    assert str(SAMPLES.parent.parent).encode() not in (tmp_path / "m.onnx").read_bytes()


def test_a_gan_model_is_not_exported(cli, tmp_path):
    status, _, err = cli("export", "mnist-gan", "-o", tmp_path / "m.onnx")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "only an atlas" in err


def test_the_estimator_passes_scikit_learns_checks():
    results = check_estimator(preimage.Estimator(epochs=3), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45


def test_default_training_is_within_a_point_of_an_svm_and_calibrated():
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=2, stratify=y)
    estimator = preimage.Estimator().fit(X, y)
    accuracy = estimator.score(X_test, y_test)
    assert accuracy >= SVC().fit(X, y).score(X_test, y_test) - 0.01
    assert estimator.predict_proba(X_test).max(1).mean() == pytest.approx(accuracy, abs=0.025)
    assert estimator.model_.input_shape == (1, 8, 8)


def test_the_temperature_of_known_probabilities_is_recovered():
    logits = 2 * torch.randn(5000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(7 * logits, labels) == pytest.approx(7, rel=0.1)
