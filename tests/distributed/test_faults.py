"""Killed workers, lost hosts, cut links and stalled ranks, and the runs that outlast them."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from hosts import ON_HOSTS, Ranks, command, on_ranks
from models import build
from namespaces import Network, end_tree
from steps import sgd
from tests.distributed.test_hosts import linear, squares
from tests.tools.test_train_command import LINES

pytestmark = ON_HOSTS
TIMEOUT = 5


def until(is_done, seconds=240):
    deadline = time.monotonic() + seconds
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def step_on(rank, folder):
    model, x = linear(), torch.ones(6, 4)
    options = {"loss": squares, "strategy": "dp", "timeout": TIMEOUT}
    with pytest.raises(sw.DeviceLost) as lost, sw.Trainer(model, sgd(model), **options) as trainer:
        while True:
            float(trainer.step(x))
            Path(folder, f"stepped {rank}").touch()
            if rank == 2 and Path(folder, "dawdle").exists():
                time.sleep(600)
    return str(lost.value)


FAULTS = {
    "a killed worker": (
        lambda rank, *_: rank.children()[0].kill(),
        "rank 2: the worker of host2/cpu was killed",
    ),
    "a lost host": (lambda rank, network, _: (network.cut(2), end_tree(rank.pid)), "lost rank 2"),
    "a stopped rank": (lambda rank, *_: rank.suspend(), "lost rank 2"),
    "a stopped worker": (lambda rank, *_: rank.children()[0].suspend(), "rank 2: no answer from host2/cpu"),
    "a dawdling script": (lambda _, __, folder: (folder / "dawdle").touch(), "rank 2 did not make this call"),
    # If only rank 2 still needed the link in that step, the others wait for it in the next.
    "one cut link": (
        lambda _, network, __: network.cut(2, [1]),
        "cannot reach each other|no answer from|rank 2 did not make this call, or stalled",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.quick_cases(0, 1, 2, 5)
def test_a_fault_ends_the_step_on_all_others(tmp_path, fault):
    cause, pattern = FAULTS[fault]
    with Network(3) as network, Ranks(network, (1, 1, 1), step_on, tmp_path) as ranks:
        until(lambda: len(list(tmp_path.iterdir())) == 3)
        cause(psutil.Process(ranks.processes[2].pid), network, tmp_path)
        for message in ranks.results([0, 1], 12 * TIMEOUT):  # the default limit is ten times that
            with pytest.raises(sw.Error, match=pattern):
                raise sw.Error(message)


def stall_in_capture(rank):
    model = linear()
    with (
        pytest.raises(sw.DeviceLost, match="rank 1 did not make this call, or stalled"),
        sw.Trainer(
            model, sgd(model), loss=lambda *given: time.sleep(600 * rank) or squares(*given), timeout=3
        ) as trainer,
    ):
        trainer.step(torch.ones(2, 4))


def test_a_rank_that_stalls_inside_a_call():
    with Network(2) as network, Ranks(network, (1, 1), stall_in_capture) as ranks:
        ranks.results([0])


def rows_of(out):
    """Of the metrics, without their times."""
    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) | {"seconds": 0} for line in lines]


class Training:
    """An exact run of `shardwise train`, and the same one without a break on one device."""

    def __init__(self, run, folder, tmp_path):
        model, self.run, self.out = build("llama"), run, tmp_path / "out"
        del model.model.layers[1:]
        model.config.num_hidden_layers, model.config.attention_dropout = 1, 0.1
        model.save_pretrained(tmp_path / "model")
        for each in Path(folder).glob("token*"):
            (tmp_path / "model" / each.name).write_bytes(each.read_bytes())
        (tmp_path / "data.txt").write_text("\n".join(LINES))
        self.common = ["train", str(tmp_path / "model"), "--data", str(tmp_path / "data.txt")]
        self.common += ["--batch", "3", "--length", "8", "--lr", "1e-3", "--numerics", "exact"]
        self.common += ["--warmup", "0", "--decay", "0"]  # the defaults follow --steps, which differs here

    def arguments(self, steps, *more):
        return [*self.common, "--out", str(self.out), "--steps", str(steps), *more]

    def assert_unbroken(self):
        rows, whole = rows_of(self.out), self.out.with_name("whole")
        assert (
            self.run(*self.common, "--out", str(whole), "--steps", str(len(rows)), "--devices", "cpu")[0] == 0
        )
        assert rows == rows_of(whole)
        found, expected = (load_file(each / "model" / "model.safetensors") for each in (self.out, whole))
        assert found.keys() == expected.keys() and all(
            torch.equal(found[key], expected[key]) for key in found
        )


@pytest.fixture
def training(run, folder, tmp_path):
    return Training(run, folder, tmp_path)


def with_own_data(rank, other, *arguments):
    arguments = [other if rank == 1 and argument.endswith("data.txt") else argument for argument in arguments]
    return command(rank, *arguments)


def test_other_data_on_one_host_stops_all_before_the_first_step(training, tmp_path):
    (other := tmp_path / "other.txt").write_text("\n".join(reversed(LINES)))
    with Network(2) as network:
        ended = on_ranks(network, (1, 1), with_own_data, str(other), *training.arguments(9))
    assert all(status == 1 and "disagree on the data" in errors for status, _, errors in ended)
    assert not training.out.exists()


@pytest.mark.quick_cases(0)
@pytest.mark.parametrize("kills", [4, 20])
def test_kills_and_a_sigterm_lose_nothing(training, kills):
    chance, out = random.Random(0), training.out
    arguments = training.arguments(
        10**6, "--resume", "--save-every", "1", "--strategy", "dp", "--timeout", "60"
    )

    def latest():
        return max((int(each.name[5:]) for each in out.glob("step-*")), default=0)

    with Network(2) as network:
        for kill in range(kills):
            saved, victim, drafts = latest(), chance.randrange(2), set(out.glob(".step-*draft*"))
            with Ranks(network, (1, 1), command, *arguments) as ranks:
                process = psutil.Process(ranks.processes[victim].pid)
                if kill % 4 == 1:  # as it starts
                    until(process.children)
                elif kill % 4 == 2:  # amid a save
                    until(lambda: set(out.glob(".step-*draft*")) - drafts)  # noqa: B023
                else:
                    until(lambda: latest() > saved)  # noqa: B023
                time.sleep(chance.random() * (0.5, 0.01, 0.1, 0.1)[kill % 4 - 1])
                chance.choice([process, *process.children()]).kill()
                if kill < 3:  # later, the survivor is ended as torchrun would end it
                    ((status, _, errors),) = ranks.results([1 - victim])
                    assert status == 1 and f"rank {victim}" in errors, errors
            assert latest() >= saved
        saved = latest()
        with Ranks(network, (1, 1), command, *arguments, "--save-every", "1000") as ranks:
            until(lambda: len(rows_of(out)) > saved + 2)
            os.kill(ranks.processes[1].pid, signal.SIGTERM)
            assert [each[0] for each in ranks.results()] == [128 + signal.SIGTERM] * 2
        assert latest() == len(rows_of(out)) > saved >= kills // 2
        ended = on_ranks(network, (1, 1), command, *training.arguments(latest() + 2, "--resume"))
    assert [each[0] for each in ended] == [0, 0]
    training.assert_unbroken()


@pytest.mark.quick_cases()
def test_torchrun_shrinks_three_hosts_to_two(training, tmp_path):
    settings = "last_call_timeout=3,keep_alive_interval=2,keep_alive_max_attempt=5"
    arguments = training.arguments(24, "--save-every", "2", "--strategy", "zero=1", "--timeout", "15")
    with Network(3) as network, open(tmp_path / "log", "w") as log:

        def start(host):
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3"]
            launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={network.addresses[0]}", "--rdzv-id=test"]
            launcher += [
                f"--rdzv-conf=is_host={host == 0},{settings}",
                f"--local-addr={network.addresses[host]}",
            ]
            return network.start(host, [*launcher, "-m", "shardwise", *arguments], stdout=log, stderr=log)

        agents = list(map(start, range(3)))
        until(lambda: len(rows_of(training.out)) > 4)
        network.cut(2)
        end_tree(agents[2].pid)
        statuses = [each.wait(300) for each in agents[:2]]
    printed = (tmp_path / "log").read_text()
    assert statuses == [0, 0], printed
    before, after = printed.split("resuming after step")
    assert "Plan dp=3" in before and "lost rank 2" in before and "Plan dp=2" in after
    assert printed.count("24 steps, last loss") == 1 and len(rows_of(training.out)) == 24
    training.assert_unbroken()
