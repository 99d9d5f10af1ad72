"""Ranks on the hosts of a `Network`, with the variables that torchrun would give them."""

import contextlib
import ctypes
import io
import itertools
import os
import signal
import sys
import tempfile
import time
import traceback

import psutil
import pytest
import torch

from forking import CONTEXT, STACKS, ForkedWorker, give_stacks_on_request, starting
from namespaces import end_tree, tree
from shardwise.distributed.coordinator import leave
from shardwise.runtime import processes
from shardwise.tools.cli import main

ON_HOSTS = [pytest.mark.hosts, pytest.mark.xdist_group("hosts")]
PORTS = itertools.count(21000 + os.getpid() % 100 * 100)


def _rank(namespace, variables, stacks, pipe, function, arguments):
    if namespace:
        assert ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0) == 0
    for name in [name for name in os.environ if name.startswith("SHARDWISE_")]:
        del os.environ[name]  # the fork server has those of the test that started it
    os.environ.update(variables)
    # Gloo's threads lock the flight recorder after each collective. A worker forked just then would wait for ever.
    os.environ |= {STACKS: stacks, "TORCH_FR_BUFFER_SIZE": "0"}
    give_stacks_on_request()
    torch.set_num_threads(1)
    if not torch.cuda.device_count():
        processes.subprocess = starting(ForkedWorker)
    try:
        pipe.send((function(int(variables["RANK"]), *arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    leave("")
    os._exit(0)


class Ranks:
    """`layout` is the number of ranks on each host. Each calls `function(rank, *arguments)`.

    Without a network, the hosts meet on loopback.
    """

    def __init__(self, network, layout, function, *arguments):
        places = [(host, local) for host, count in enumerate(layout) for local in range(count)]
        shared = {name: text for name, text in os.environ.items() if name.startswith("SHARDWISE_")}
        shared |= {
            "SHARDWISE_PROFILE": os.environ.get("SHARDWISE_PROFILE", ""),
            "WORLD_SIZE": len(places),
        }
        shared |= {
            "MASTER_ADDR": network.addresses[0] if network else "127.0.0.1",
            "MASTER_PORT": next(PORTS),
        }
        self.processes, self.pipes = [], []
        self.stacks = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        for rank, (host, local) in enumerate(places):
            variables = shared | {"RANK": rank, "GROUP_RANK": host, "LOCAL_RANK": local}
            ours, theirs = CONTEXT.Pipe(False)
            setting = (
                network and network.namespace(host),
                {name: str(each) for name, each in variables.items()},
                self.stacks.name,
            )
            self.processes.append(CONTEXT.Process(target=_rank, args=(*setting, theirs, function, arguments)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def results(self, ranks=None, seconds=240):
        """The first failure is raised with those of the others, one of which may be its cause."""
        replies = []
        for rank in range(len(self.pipes)) if ranks is None else ranks:
            assert self.pipes[rank].poll(seconds), f"rank {rank} hangs\n{self._whereabouts()}"
            replies.append(self.pipes[rank].recv())
        assert not any(fault for _, fault in replies), "\n".join(fault for _, fault in replies if fault)
        return [result for result, _ in replies]

    def _whereabouts(self):
        """The stacks of the ranks and workers that live, and the replies that are waiting."""
        lines = []
        for rank, own in enumerate(self.processes):
            for process in tree(own.pid) if own.is_alive() else ():
                with contextlib.suppress(psutil.Error):
                    lines.append(
                        f"rank {rank}, process {process.pid}, after {process.cpu_times().user} s of CPU:"
                    )
                    process.send_signal(signal.SIGUSR2)
                    time.sleep(0.2)
                    lines.append(self.stacks.read())
        for rank, pipe in enumerate(self.pipes):
            with contextlib.suppress(EOFError):
                lines += [f"rank {rank} has ended: {pipe.recv()}"] if pipe.poll() else []
        return "\n".join(lines)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self.processes:
            if each.is_alive():
                end_tree(each.pid)
            each.join()
        self.stacks.close()


def on_ranks(network, layout, function, *arguments):
    with Ranks(network, layout, function, *arguments) as ranks:
        return ranks.results()


def command(rank, *arguments):
    """For a rank: the status, the output and the errors of `shardwise`."""
    sys.argv, out, err = ["shardwise", *map(str, arguments)], io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as end:
        main()
    return end.value.code, out.getvalue(), err.getvalue()
