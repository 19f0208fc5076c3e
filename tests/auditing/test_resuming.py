"""Audits that are stopped, go on, and spread over a cluster."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import SAMPLES
from disguises import Rounding
from torch import nn

import preimage
from preimage.auditing import run
from preimage.runtime import deadline

SETTINGS = {"effort": "quick", "shard_size": 4, "draws": 4}
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


class Noisy(nn.Module):
    """Its outcomes show whether every shard is seeded alike. Workers cannot import this file."""

    def __init__(self, net):
        super().__init__()
        self.net = Rounding(net)

    def forward(self, x):
        return self.net(x + 0.05 * torch.randn_like(x))


@pytest.fixture(scope="module")
def batch(digits):
    data = digits.sample(24)
    return data.images, data.labels


def audit(model, batch, threat="linf:0.1", **settings):
    return preimage.audit(model, *batch, threat, **SETTINGS | settings)


def assert_same(report, expected):
    assert report.summary() == expected.summary()
    assert torch.equal(report.adversarials, expected.adversarials)


def shards_in(folder):
    return sorted(folder.glob("shards/0*.safetensors"))


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


@pytest.fixture
def stop_at(monkeypatch):
    """Makes one shard raise an exception, once. Returns the numbers of the shards that ran."""
    ran, shard = [], run.audit_shard

    def arrange(stop, exception):
        def watched(job, number, **images):
            ran.append(number)
            if number == stop and ran.count(stop) == 1:
                raise exception
            return shard(job, number, **images)

        monkeypatch.setattr(run, "audit_shard", watched)
        return ran

    return arrange


@pytest.mark.parametrize("exception", [KeyboardInterrupt, deadline.OutOfTime])
def test_a_stopped_audit_is_partial_and_goes_on(exception, stop_at, net, batch, tmp_path):
    expected = audit(Noisy(net), batch)
    ran = stop_at(3, exception)
    partial = audit(Noisy(net), batch, folder=tmp_path)
    assert (partial.status, partial.finished, partial.images) == ("partial", 12, 24)
    assert not partial.passes(0)
    assert "12 of 24 images" in partial.verdict
    done = [outcome for outcome in partial.outcomes if outcome.outcome != "unfinished"]
    assert done == [expected.outcomes[outcome.index] for outcome in done]
    assert partial.robust_accuracy == pytest.approx(sum(o.accuracy for o in done) / 12)
    assert preimage.load_report(tmp_path).summary() == partial.summary()
    assert_same(audit(Noisy(net), batch, folder=tmp_path), expected)
    assert ran == [0, 1, 2, 3, 3, 4, 5]


def test_a_slow_model_gets_an_estimate_and_keeps_to_the_budget(net, batch, tmp_path, capsys):
    calls = []
    net.register_forward_pre_hook(lambda *_: calls.append(time.sleep(0.05)))
    report = audit(net, batch, budget=0.5, folder=tmp_path, progress=True)
    # The estimate and the first probes come before the budget can stop anything.
    assert len(calls) < 25
    assert "Estimate" in capsys.readouterr().err
    assert (report.status, report.finished, report.robust_accuracy) == ("partial", 0, 0)
    assert {outcome.outcome for outcome in report.outcomes} == {"unfinished"}
    assert "Nothing is known" in (tmp_path / "report.html").read_text("utf-8")


def test_another_audits_results_are_neither_mixed_in_nor_overwritten(net, batch, tmp_path):
    batch = x, y = batch[0][:4], batch[1][:4]
    audit(net, batch, folder=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def refused(cause, model=net, images=batch, **settings):
        with pytest.raises(preimage.Error, match=f"another {cause}"):
            audit(model, images, folder=tmp_path, **settings)

    refused("threat", threat="linf:0.2")
    refused("data set", images=(x.flip(0), y.flip(0)))
    refused("setting for seed", seed=1)
    refused("model", model=nn.Sequential(net))
    # The same weights and structure, with other code.
    net.register_forward_pre_hook(lambda _, inputs: inputs[0].round())
    refused("model")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert_same(audit(net, batch, folder=tmp_path, overwrite=True), audit(net, batch))
    assert (tmp_path / "notes.txt").exists()


def test_a_report_without_shards_is_not_overwritten(net, batch, tmp_path):
    audit(net, (batch[0][:5], batch[1][:5])).save(tmp_path)
    with pytest.raises(preimage.Error, match="--overwrite"):
        audit(net, batch, folder=tmp_path)


def test_a_damaged_shard_is_computed_again(stop_at, net, batch, tmp_path):
    expected, ran = audit(net, batch, folder=tmp_path), stop_at(None, None)
    damaged = shards_in(tmp_path)[2]
    damaged.write_bytes(damaged.read_bytes()[:-20] + bytes(range(20)))
    assert_same(audit(net, batch, folder=tmp_path), expected)
    assert ran == [2]


def test_a_full_disk_leaves_earlier_shards_whole(stop_at, net, batch, tmp_path, monkeypatch):
    expected, ran = audit(net, batch), stop_at(None, None)

    def fill_up(_):
        if len(shards_in(tmp_path)) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        with pytest.raises(preimage.Error, match=r"cannot write .*: No space left on device$"):
            audit(net, batch, folder=tmp_path)
    assert not list(tmp_path.rglob("*.part"))
    assert_same(audit(net, batch, folder=tmp_path), expected)
    assert ran == [0, 1, 2, 2, 3, 4, 5]


def command(folder, *extra):
    options = "--threat l2:1.58 --limit 24 --effort quick --shard-size 4 --json -o".split()
    return ["audit", "mnist", str(SAMPLES / "mnist.npz"), *options, str(folder), *extra]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--budget", "soon"], "90s, 10m"),
        (["--workers", "0"], "workers must be"),
        (["--workers", "2", "--scheduler", "x"], "choose one"),
    ],
)
def test_bad_options_get_one_line(extra, cause, cli, tmp_path):
    status, out, err = cli(*command(tmp_path, *extra))
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_an_unwritable_folder_gets_one_line(cli, tmp_path):
    (tmp_path / "file").touch()
    status, _, err = cli(*command(tmp_path / "file/out"))
    assert (status, len(err.splitlines())) == (2, 1)
    assert "cannot write" in err


@posix
def test_after_ctrl_c_and_sigkill_the_report_is_that_of_an_unbroken_audit(cli, tmp_path):
    def signalled(number):
        count = len(shards_in(tmp_path))
        line = [sys.executable, "-m", "preimage", *command(tmp_path)]
        with subprocess.Popen(
            line,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            wait_for(lambda: len(shards_in(tmp_path)) > count)
            process.send_signal(number)
            return *process.communicate(), process.returncode

    out, err, status = signalled(signal.SIGINT)
    assert (status, json.loads(out)["status"], "Traceback" in err) == (130, "partial", False)
    assert signalled(signal.SIGKILL)[2] == -signal.SIGKILL
    assert len(shards_in(tmp_path)) < 6
    resumed = cli(*command(tmp_path))[1]
    assert json.loads(resumed)["status"] == "complete"
    assert resumed == cli(*command(tmp_path / "unbroken"))[1]


def test_local_workers_give_the_same_report(net, batch):
    assert_same(audit(Noisy(net), batch, workers=2), audit(Noisy(net), batch))


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers on loopback, started as the docs say."""
    dask, file, processes = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json", []

    def start(*arguments):
        line = [*dask, *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        line += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
        processes.append(subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny")
        wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        yield json.loads(file.read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_same_report_though_a_worker_is_killed(cluster, net, batch, tmp_path):
    from distributed import Client

    (address, workers), folder = cluster, tmp_path / "out"
    expected = audit(Noisy(net), batch)
    with Client(address, set_as_default=False) as client, ThreadPoolExecutor(1) as pool:
        client.wait_for_workers(2, timeout=60)

        def kill_a_busy_worker():
            wait_for(lambda: len(shards_in(folder)) >= 2 and all(client.processing().values()))
            workers[0].kill()
            return len(shards_in(folder))

        killed_at = pool.submit(kill_a_busy_worker)
        report = audit(Noisy(net), batch, scheduler=address, folder=folder)
    assert killed_at.result() < len(shards_in(folder))
    assert_same(report, expected)


def test_a_model_that_cannot_be_sent_is_named(net, batch):
    import threading

    net.lock = threading.Lock()
    with pytest.raises(preimage.Error, match="cannot be sent to a worker"):
        audit(net, batch, workers=1)


def test_without_dask_only_the_cluster_is_missing(net, batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "preimage.shards.cluster", raising=False)
    few = batch[0][:5], batch[1][:5]
    assert audit(net, few).status == "complete"
    with pytest.raises(preimage.Error, match=r"\[cluster\] extra"):
        audit(net, few, workers=2)
