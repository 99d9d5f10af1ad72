"""Every rank runs the same plain loop on a distributed model, and one of them may read more than the others."""

import copy
import os
import random
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import shardwise as sw
from hosts import PORTS, on_ranks
from scripts import Net, assert_runs_alike, read, rows, seeded
from shardwise.control import lone_reads, schedule
from steps import sgd
from user_scripts import SCRIPTS

pytestmark = pytest.mark.xdist_group("hosts")


def run_scripts(_, names, strategy):
    for name in names:
        assert_runs_alike(SCRIPTS[name], strategy, "cpu", inline=False)


@pytest.mark.parametrize(
    ("names", "strategy"),
    [
        (["a_language_model", "python_that_reads_tensors"], "tp"),
        (list(SCRIPTS), "dp,zero=1"),
        (list(SCRIPTS), "pp,microbatches=2"),
    ],
)
@pytest.mark.quick_cases(0)
def test_scripts(names, strategy):
    on_ranks(None, (1, 1), run_scripts, names, strategy)


def run_out_of_step(rank, seed):
    """Ranks that are late for each other's reads give up waiting, and read alone."""
    lone_reads.SECONDS_FOR_A_PASS, lone_reads.SECONDS_FOR_LESS = 0.05, 0.02
    pauses, fetch = random.Random(2 * seed + rank), lone_reads.fetch
    lone_reads.fetch = lambda *given: time.sleep(pauses.choice([0, 0, 0, 0.02, 0.08])) or fetch(*given)
    run_scripts(rank, ["a_language_model", "python_that_reads_tensors"], "tp")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick_cases(0)
def test_ranks_that_read_at_different_times(seed):
    on_ranks(None, (1, 1), run_out_of_step, seed)


def logging_loop(model, logs):
    optimizer, log, average = sgd(model), [], logs and copy.deepcopy(model.state_dict())

    def note(make):
        log.extend([read(make())] if logs else [])

    for _ in range(3):
        for _ in range(2):
            scores = model(rows(200))
            loss = scores.square().mean()
            note(lambda loss=loss, scores=scores: (loss, scores.argmax(1)))
            loss.backward()
            note(lambda: model.first.weight.grad.norm())
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        unread = logs and model.second.weight.detach().square().sum()
        optimizer.step()
        optimizer.zero_grad()
        note(
            lambda norm=norm, unread=unread: (
                norm,
                unread,
                model.first.weight.cpu(),
                optimizer.state_dict()["state"],
            )
        )
        for name, tensor in model.state_dict().items() if logs else ():
            average[name].lerp_(tensor, 0.5)
    note(lambda: average)
    return log


def log_on_one_rank(rank, logger, strategy):
    schedule.LARGEST_ON_HOST = 2**10
    seeded()
    expected = logging_loop(reference := Net(), rank == logger)
    seeded()
    with sw.controller(model := sw.distribute(Net(), "cpu", strategy=strategy)) as controller:
        found = logging_loop(model, rank == logger)
        assert all(device.flops for device in controller.plan.devices)
    torch.testing.assert_close(
        [found, model.state_dict()], [expected, reference.state_dict()], rtol=1e-3, atol=1e-5
    )
    return len(found)


@pytest.mark.parametrize(
    ("layout", "logger", "strategy"), [((1, 1), 0, "dp,zero=3"), ((2, 1), 1, "tp"), ((1, 1), 1, "pp")]
)
@pytest.mark.quick_cases(0)
def test_one_rank_logs(layout, logger, strategy):
    assert on_ranks(None, layout, log_on_one_rank, logger, strategy)[logger] == 16


def resume_with_own_seeds(rank, folder):
    seeded()
    with sw.controller(sw.distribute(Net(), "cpu", strategy="tp")) as controller:
        torch.manual_seed(rank)
        controller.save(folder)
        expected = torch.rand(3)
        controller.load(folder)
        assert torch.equal(torch.rand(3), expected)


def test_each_rank_resumes_its_own_random_numbers(tmp_path):
    on_ranks(None, (1, 1), resume_with_own_seeds, tmp_path)


def go_separate_ways(rank, folder):
    seeded()
    with sw.controller(model := sw.distribute(Net(), "cpu", strategy="tp")) as controller:
        with pytest.raises(sw.Error, match=r"rank 0 calls `save`, and rank 1 .*the same calls"):
            model(rows()) if rank else controller.save(folder)
        with torch.no_grad(), pytest.raises(sw.Error, match="the shapes of the batch"):
            model(rows(8 + rank))


def test_ranks_that_go_separate_ways_learn_of_it_at_once(tmp_path):
    on_ranks(None, (1, 1), go_separate_ways, tmp_path)


SAVING = f"""
import sys, time, torch, torch.distributed as dist, shardwise as sw
from scripts import Net, rows
from {lone_reads.__name__} import __dict__ as settings

def main():
    settings["SECONDS_FOR_A_PASS"] = 0.5
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = sw.distribute(Net(), "cpu", strategy="tp")
    model(given := rows()).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    scores = model(given)
    if dist.get_rank() == 0:
        torch.save([given, scores], sys.argv[1] + "/scores")
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(2)
        torch.save(model.state_dict(), sys.argv[1] + "/weights")

main()
"""


def test_one_rank_saves_while_the_other_waits_at_a_barrier_or_has_ended(tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(next(PORTS))}
    shared |= {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SAVING, tmp_path],
            env=os.environ | shared | dict.fromkeys(("RANK", "GROUP_RANK"), str(rank)),
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (model := Net()).load_state_dict(torch.load(tmp_path / "weights"))
    given, scores = torch.load(tmp_path / "scores")
    torch.testing.assert_close(model(given), scores, rtol=1e-4, atol=1e-4)
