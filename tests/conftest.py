import collections
import gc
import itertools
import os
import signal
import sys
import tempfile

import pytest
import tokenizers
import torch
import transformers as tf

from forking import ServedWorker, starting
from models import VOCABULARY, build
from namespaces import lacking
from shardwise.base.errors import Error
from shardwise.compiler import program_cache
from shardwise.control.families import Family
from shardwise.runtime import local_executor as executor
from shardwise.runtime import processes
from shardwise.serve import padded
from shardwise.tools.cli import main

# Tests run side by side, and spinning threads would slow them all.
torch.set_num_threads(1)

# The suite's processes share one cache of profiles and plans, which is not the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="test-cache-")
    os.environ["SHARDWISE_CACHE"] = CACHE.name

# A measured speed would make a plan depend on the machine's load. Tests that want one use `profiled`.
os.environ["SHARDWISE_PROFILE"] = "0"

# Tests of fused programs must not find them still unfused.
os.environ["SHARDWISE_FUSE"] = "first"

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each full collection would walk through all that the imports have made.
gc.freeze()
gc.set_threshold(50_000)

TEMPLATE = "{% for turn in messages %}w3 {{ turn.content }} w4 {% endfor %}w5"


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="also those that `quick_cases` leaves out")


def pytest_collection_modifyitems(config, items):
    positions, left_out = collections.defaultdict(itertools.count), []
    for item in () if config.getoption("--all-cases") else items:
        marker = item.get_closest_marker("quick_cases")
        if marker and next(positions[item.function]) not in marker.args:
            left_out.append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hosts") and lacking():
            item.add_marker(pytest.mark.skip(reason=lacking()))


@pytest.fixture
def full_precision():
    """cuDNN's convolutions round to TF32 by default."""
    settings = torch.backends.cudnn.conv
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    yield
    settings.fp32_precision = before


@pytest.fixture
def computations(monkeypatch):
    """Those that the first device was given."""
    found, generate = [], executor.generate

    def watched(computation, *args, **kwargs):
        found.extend([computation] * (computation.device == 0))
        return generate(computation, *args, **kwargs)

    monkeypatch.setattr(executor, "generate", watched)
    return found


@pytest.fixture(autouse=True)
def seeded():
    """A test's numbers must not depend on the tests that its process ran before."""
    tf.set_seed(0)


@pytest.fixture(autouse=True)
def forked_workers(request, monkeypatch):
    if not request.node.get_closest_marker("fresh_workers") and not torch.cuda.device_count():
        monkeypatch.setattr(processes, "subprocess", starting(ServedWorker))


@pytest.fixture(autouse=True)
def compiled_afresh(request, monkeypatch):
    """Programs from another test would skip the passes that this one watches."""
    if not request.node.get_closest_marker("cached_programs"):
        monkeypatch.setattr(program_cache, "entry_for", lambda *_: None)


@pytest.fixture(autouse=True)
def without_fallback_from_symbols(request, monkeypatch):
    """A fault in compiling with symbols would otherwise only cost time."""
    refuse = Family.refuse_symbols

    def refuse_or_fail(family, error):
        if not isinstance(error, Error):
            raise error
        refuse(family, error)

    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setattr(Family, "refuse_symbols", refuse_or_fail)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint with a tokenizer, whose words are w0, w1 and so on."""
    path = tmp_path_factory.mktemp("model")
    build("llama").save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(path)
    return str(path)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command, and gives its status, its output and its errors."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["shardwise", *arguments])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def small_caches(monkeypatch):
    """The cache of `generate` starts with room for about 16 tokens, so that short answers make it grow."""
    monkeypatch.setattr(padded, "SMALLEST_CACHE", 8)
    monkeypatch.setattr(padded, "FIRST_ROOM", 4)


@pytest.fixture
def profiled(monkeypatch):
    monkeypatch.delenv("SHARDWISE_PROFILE")
