"""Importing torch takes longer than most tests, so their CPU workers are forked from a process that has done so.

Tests that are marked `fresh_workers`, and the programs that tests start, have workers as users do.
"""

import faulthandler
import gc
import multiprocessing
import os
import select
import signal
import subprocess
from multiprocessing.reduction import DupFd
from types import SimpleNamespace

from shardwise.runtime import shared_memory, worker

STACKS = "FILE_FOR_STACKS"  # the variable that names it
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(
            "pytest",
            "shardwise.api.functions",
            "shardwise.tools.cli",
            "shardwise.tools.receipts.training",
            "shardwise.train.export",
        ),
        *(
            "shardwise.hf.model",
            "transformers.models.llama.modeling_llama",
            "torch._dynamo",
            "pydantic.type_adapter",
            "transformers.tokenization_utils_tokenizers",
        ),
    ]
)


def give_stacks_on_request():
    if path := os.environ.get(STACKS):
        faulthandler.register(signal.SIGUSR2, os.open(path, os.O_WRONLY | os.O_APPEND))


def starting(kind):
    """A stand-in for the module `subprocess`."""
    return SimpleNamespace(**vars(subprocess) | {"Popen": kind})


def _work(command, env, descriptors):
    """`descriptors` has, for each number that the worker expects, the one that its file has now."""
    gc.freeze()
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    *_, pipe, _, folder = command
    worker.SECONDS_TO_LINGER = shared_memory.SECONDS_TO_POLL = 1e-4  # other tests need the cores too
    nothing = os.open(os.devnull, os.O_RDWR)
    free = max(nothing, *descriptors, *map(int, os.listdir("/proc/self/fd"))) + 1
    moved = {wanted: os.dup2(own, free + at) for at, (wanted, own) in enumerate(descriptors.items())}
    for each in set(range(free)) - {1, 2, nothing}:
        os.dup2(nothing, each)
    for wanted, own in moved.items():
        os.dup2(own, wanted)
        os.close(own)
    os.environ.clear()
    os.environ.update(env)
    give_stacks_on_request()
    worker.main(pipe, str(os.getppid()), folder)


def _received(command, env, handles):
    _work(command, env, {wanted: each.detach() for wanted, each in handles.items()})


class _Passed:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def __reduce__(self):
        return _same, (DupFd(self.descriptor),)


def _same(item):
    return item


class ServedWorker:
    """A child of the server, so it knows none of the test's classes and ops."""

    def __init__(self, command, *, env, pass_fds, **_):
        handles = {each: _Passed(each) for each in pass_fds}
        self.process = CONTEXT.Process(target=_received, args=(command, env, handles), daemon=True)
        self.process.start()
        self.pid, self.kill, self.wait = self.process.pid, self.process.kill, self.process.join

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode


class ForkedWorker:
    """For a rank, whose workers must be in its namespace."""

    def __init__(self, command, *, env, pass_fds, **_):
        # If one of the rank's threads is just ending, the child can hang within `fork`. Then another is forked.
        while not self._has_forked(command, env, pass_fds):
            self.kill()
            self.wait()

    def _has_forked(self, command, env, pass_fds):
        ours, theirs = os.pipe()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            try:
                os.write(theirs, b"!")
                _work(command, env, {each: each for each in pass_fds})
            finally:
                os._exit(1)
        os.close(theirs)
        with open(ours, "rb") as pipe:
            return bool(select.select([pipe], [], [], 5)[0] and pipe.read(1))

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, _=None):
        return self.poll(0)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)
