"""Functions and services, which offer only queries."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import numpy as np
import pytest
import torch
from linear import halfway, problem

import preimage
from preimage.targets import function


@pytest.fixture
def task():
    net, x, y = problem(shape=(1, 4, 4))
    return lambda images: net(torch.from_numpy(images)).numpy(), x, y, halfway(net, x, y, "l2")


@pytest.mark.parametrize("access", ["scores", "labels"])
def test_a_function_gets_the_known_figure_and_its_queries_are_counted(access, task):
    (scores, x, y, threat), sent = task, []

    def model(images):
        sent.append(len(images))
        return scores(images) if access == "scores" else scores(images).argmax(1).tolist()

    report = preimage.audit(model, x, y, threat, effort="quick")
    assert (report.robust_accuracy, report.access) == (0.5, access)
    # Labels alone cannot settle survivors that are this close to the boundary.
    assert report.status == ("complete" if access == "scores" else "inconclusive")
    assert report.queries == sum(sent)
    assert f"only queries to rely on, which gave {access}" in report.verdict
    assert sum(attack["broke"] for attack in report.attacks) == 6


@pytest.mark.parametrize("cap", [30, 100, 400])
@pytest.mark.parametrize("threats", [1, 2])
def test_the_cap_is_hard_and_too_low_a_one_is_not_complete(cap, threats, task):
    (scores, x, y, threat), sent = task, []

    def model(images):
        sent.append(len(images))
        return scores(images).argmax(1)

    report = preimage.audit(
        model, x, y, [threat, "linf:0.001"][:threats], queries=cap, effort="quick"
    )
    assert report.queries == sum(sent) <= cap * len(x)
    assert not report.passes(0.51)
    assert cap > 30 or report.status != "complete"


def test_failures_that_last_end_the_audit_with_its_work_saved(task, tmp_path, monkeypatch):
    monkeypatch.setattr(function, "_ATTEMPTS", 3)
    scores, x, y, threat = task

    def model(images):
        if is_down and (tmp_path / "shards/000000.safetensors").exists():
            raise ConnectionError("no route")
        return scores(images)

    settings, is_down = {"effort": "quick", "shard_size": 6}, True
    partial = preimage.audit(model, x, y, threat, folder=tmp_path, **settings)
    assert (partial.status, partial.finished) == ("partial", 6)
    assert "ConnectionError: no route" in partial.verdict
    is_down = False
    resumed = preimage.audit(model, x, y, threat, folder=tmp_path, **settings)
    assert resumed.summary() == preimage.audit(model, x, y, threat, **settings).summary()


def test_a_function_that_never_works_gets_one_line(task):
    with pytest.raises(preimage.Error, match=r"AttributeError.*NumPy array"):
        preimage.audit(lambda images: images.softmax(1), *task[1:])


@pytest.fixture
def service(task):
    """The address of a local service that answers with class names, and fails one call in 20."""
    calls = count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            images = np.load(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if next(calls) % 20 else 503)
            self.end_headers()
            names = ["abcd"[label] for label in task[0](images).argmax(1)]
            self.wfile.write(json.dumps({"labels": names}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/predict"
        server.shutdown()


def test_the_client_in_the_docs_audits_a_service(service, task, cli, tmp_path, pytestconfig):
    _, x, y, threat = task
    page = (pytestconfig.rootpath / "docs/audit.md").read_text("utf-8")
    client = page.partition("as `service.py`:")[2].split("```")[1].partition("\n")[2]
    (tmp_path / "service.py").write_text(client.replace("http://localhost:8000/predict", service))
    np.savez(tmp_path / "images.npz", images=x.numpy(), labels=np.array(list("abcd"))[y])
    options = f"--threat {threat} --classes a,b,c,d --queries 2000 --effort quick --json".split()
    status, out, err = cli(
        "audit", tmp_path / "service.py:connect", tmp_path / "images.npz", *options
    )
    assert status == 0, err
    report = json.loads(out)
    assert (report["clean_accuracy"], report["robust_accuracy"]) == (1, 0.5)
