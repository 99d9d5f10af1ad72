"""What a model's own Python does beside computing: checks, globals, and cells that run again."""

import contextlib
import importlib
import math
import re
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardwise as sw
from parity import Apply, assert_same, eager
from shardwise.capture.interrupts import import_whole
from shardwise.control.repeats import Repeats
from shardwise.kernels.portable import dumps


def on(model, **options):
    return sw.parallelize(model, "cpu/2", **{"strategy": "dp", "inline": True, **options})


def raising(x):
    if x.ndim > 2 or x.min() <= 0:
        message = f"too small: {x.shape}"
        raise ValueError(message)


def raising_otherwise(x):
    if not (x <= 0).any():
        return
    raise ValueError


@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._assert((x > 0).all(), "a plain `assert`, which pytest would rewrite here"),
        raising,
        raising_otherwise,
        lambda x: torch._check_tensor_all(x > 0),
        lambda x: torch._check_tensor_all(x > 0, lambda: f"the least is {x.min().item()}"),
        lambda x: torch.distributions.Normal(0, x, validate_args=True),
    ],
)
def test_a_check_runs_in_every_call(check):
    model, x = Apply(lambda x, layer: (check(y := layer(x)), y)[1], layer=nn.PReLU()), torch.rand(4, 3) + 1
    with on(model, strategy="dp,microbatches=2") as parallel:
        assert_same(parallel(x), eager(model, x))
        for row in (0, 3):
            with pytest.raises(sw.Error, match=r"the check at .*test_own_code.py:\d+ .* failed"):
                parallel(x.index_fill(0, torch.tensor(row), -1))
        assert_same(parallel(x), eager(model, x))


def caught_by_name(call):
    try:
        return call()
    except KeyboardInterrupt:
        raise
    except (KeyError, IndexError, torch.OutOfMemoryError, OSError, TypeError, EOFError, ValueError):
        return None


def caught_by_base(call):
    try:
        with torch.no_grad():
            return call()
    except Exception:
        return None


RECOVERABLE = (KeyError, ValueError)


def caught_by_alias(call):
    try:
        return call()
    except RECOVERABLE:
        return None


def caught_by_expression(call):
    try:
        return call()
    except RECOVERABLE[1]:
        return None


def suppressed(call):
    with contextlib.suppress(ValueError):
        return call()


def not_caught(call):
    try:
        return call()
    except (KeyboardInterrupt, torch.OutOfMemoryError):
        return None
    finally:
        del call


@pytest.mark.parametrize(
    "around", [caught_by_name, caught_by_base, caught_by_alias, caught_by_expression, suppressed, not_caught]
)
def test_a_script_catches_a_failed_check_as_in_eager(around):
    model, x = Apply(lambda x, layer: (raising(y := layer(x)), y)[1], layer=nn.PReLU()), torch.rand(4, 3) + 1
    expected = eager(model, x)
    with sw.controller(sw.distribute(model, "cpu/2", strategy="dp", inline=True)):
        assert_same(torch.tensor(around(lambda: model(x)).tolist()), expected)
        if around is not_caught:
            with pytest.raises(sw.Error, match="the check at"):
                around(lambda: model(-x)).tolist()
        else:
            assert around(lambda: model(-x)) is None


@pytest.mark.parametrize(
    ("draw", "bad"),
    [
        *((lambda x: torch.multinomial(x, 1), bad) for bad in (math.nan, math.inf, 0)),
        (lambda x: torch.multinomial(x, 5, replacement=True), -1),
        *((torch.bernoulli, bad) for bad in (math.nan, 7, -1)),
        (lambda x: torch.empty_like(x).bernoulli_(x), 7),
        (lambda x: torch.normal(x, x), -1),
        (lambda x: torch.normal(0.0, x), math.nan),
    ],
)
def test_a_draw_refuses_the_tensors_that_eager_refuses(draw, bad):
    model = Apply(lambda x, layer: draw(layer(x)), layer=nn.PReLU().requires_grad_(False))
    wrong = (x := torch.rand(4, 3)).index_fill(0, torch.tensor(3), bad)
    with pytest.raises(RuntimeError):
        model(wrong)
    with on(model) as parallel:
        with pytest.raises(sw.Error, match=r"the check at .*test_own_code.py:\d+ .* failed: \w+ needs"):
            parallel(wrong)
        assert parallel(x).shape == model(x).shape


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.multinomial(x, 0),
        lambda x: torch.multinomial(x.long() + 1, 1),
        lambda x: torch.empty_like(x).bernoulli_(7.0),
        lambda x: torch.empty_like(x).uniform_(2, 1),
        lambda x: torch.randint_like(x, 5, 3),
        lambda x: torch.native_dropout(x, 2.0, True),
    ],
)
def test_a_draw_refuses_the_settings_that_eager_refuses(draw):
    model, x = Apply(lambda x, layer: draw(layer(x)), layer=nn.PReLU()), torch.rand(4, 3)
    with pytest.raises(RuntimeError) as expected:
        model(x)
    with on(model) as parallel, pytest.raises(sw.Error, match=re.escape(str(expected.value))):
        parallel(x)


def test_a_failed_check_changes_no_weight():
    model, x = nn.PReLU(), torch.rand(4, 3) + 1

    def loss(model, x):
        raising(model(x))
        return model(-x).sum()

    with sw.Trainer(model, torch.optim.SGD(model.parameters()), "cpu", loss=loss) as trainer:
        with pytest.raises(sw.Error, match="the check at"):
            print(trainer.step(-x))
        assert trainer.state_dict()["weight"] == 0.25
        assert "loss -" in str(trainer.step(x))


def raising_later(x):
    if x.sum() > 0:
        if len(x) > 5:
            raise ValueError
        return x
    return -x


@pytest.mark.parametrize(
    "function", [raising_later, lambda x: x.numpy().tolist(), lambda x: f"{x.sum():.2f}"]
)
def test_other_uses_of_contents_end_a_graph(function):
    model = Apply(lambda x, layer: function(layer(x)), layer=nn.PReLU())
    with on(model) as parallel:
        for x in (torch.ones(2), -torch.ones(2)):
            assert_same(parallel(x), eager(model, x))


def test_bad_offsets_and_a_plan_of_sparse_gradients_are_refused():
    bag, ids = nn.EmbeddingBag(5, 2, sparse=True), torch.tensor([[1, 2]])
    with on(bag) as parallel, pytest.raises(sw.Error, match="offsets must rise"):
        parallel(ids[0], torch.tensor([0, 3]))
    with pytest.raises(sw.Error, match="sparse"):
        sw.plan(bag, ids, "cpu", train=True, loss=lambda model, ids: model(ids).sum())


OP = """
@torch.library.custom_op("test_own_code::act", mutates_args=())
def act(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() * GAIN
act.register_fake(lambda x, *_: torch.empty_like(x))
"""
MODEL = """
GAIN, SHIFTS, SETTINGS = 2, [1], {"scale": 1}
def finish(x):
    return x * SETTINGS["scale"]
class Model(torch.nn.Module):
    def forward(self, x):
        return finish(self.shifted(act(x)))
    def shifted(self, x):
        return x + sum(SHIFTS)
"""


def test_cells_that_run_again_are_noticed_by_the_workers():
    notebook, x = {"__name__": "notebook", "torch": torch}, torch.randn(4, 3)
    exec(OP + MODEL, notebook)
    model = notebook["Model"]()
    with on(model, inline=False) as parallel:
        for cell in [
            "",
            "GAIN = 3",
            "SETTINGS['scale'] = 0.5",
            "SHIFTS.append(2)",
            "def finish(x): return -x",
            OP.replace("tanh", "sin"),
            OP.replace("Tensor)", "Tensor, by: int = 7)").replace("GAIN", "by"),
        ]:
            exec(cell, notebook)
            assert_same(parallel(x), eager(model, x))


MODULES = {
    "own_package/settings.py": """
import threading, types, torch
GAIN, SHIFT, UNREAD = 1.0, 0.0, (line for line in ())
TABLE, GUARDED, BACKEND = torch.zeros(2**19), {"lock": threading.Lock(), "offsets": [0.0]}, None
STORE = types.SimpleNamespace(layer=torch.nn.Linear(3, 2**17).requires_grad_(False))
OPTIONAL, LAZY = None, {"is_tried": False, "lock": None, "gain": 1.0}
class Loader:
    def __init__(self):
        self.is_ready, self.lock, self.gain = False, None, 1.0
    def loaded(self):
        if not self.is_ready:
            self.is_ready, self.lock = True, threading.Lock()
        return self.gain * (self.lock is not None)
LOADER = Loader()
class Limits:
    most = 9.0
""",
    "own_helpers.py": """
data = None
def shifted(x):
    from own_package.settings import SHIFT
    return x + SHIFT
""",
    "own_ops.py": """
import functools, threading, torch
import own_helpers
from own_package import settings
POWER, LOCK, USUAL, IS_READY = 1, threading.Lock(), object(), False
@functools.cache
def half(given, usual=USUAL):
    global IS_READY, HALF
    if not IS_READY:
        IS_READY, HALF = True, lambda: 0.5
    return HALF() if given is usual else 0
def raised(x):
    return x.clamp(max=settings.Limits.most) ** POWER
@torch.library.custom_op("own_ops::plain", mutates_args=())
def plain(x: torch.Tensor) -> torch.Tensor:
    return own_helpers.shifted(raised(x) * settings.GAIN)
@torch.library.custom_op("own_ops::locked", mutates_args=())
def locked(x: torch.Tensor) -> torch.Tensor:
    with LOCK:
        return own_helpers.shifted(raised(x) * settings.GAIN) * half(USUAL)
@torch.library.custom_op("own_ops::large", mutates_args=())
def large(x: torch.Tensor) -> torch.Tensor:
    found = settings.TABLE[:3].to(x.device) + settings.STORE.layer(x.cpu())[:, :3].to(x.device)
    if not settings.LAZY["is_tried"]:
        settings.LAZY.update(is_tried=True, lock=threading.Lock())
    found += (settings.LAZY["lock"] is None) + (settings.OPTIONAL.table[0] if settings.OPTIONAL else x.data[0])
    found *= settings.LAZY["gain"] * settings.LOADER.loaded()
    return found + sum(settings.GUARDED.get("offsets", [7])) + (settings.BACKEND is None)
STATE = {"is_tried": False, "lock": None, "gain_3": 1.0, "start_3": 0.0, "shift": 0.0, "twice": True}
@torch.library.custom_op("own_ops::lazy", mutates_args=())
def lazy(x: torch.Tensor) -> torch.Tensor:
    if not STATE["is_tried"]:
        STATE["is_tried"], STATE["shift"] = True, 1.0
        STATE["lock"] = (threading.Lock(), STATE[f"start_{x.shape[1]}"])
    found = x * STATE[f"gain_{x.shape[1]}"] + STATE["shift"] + STATE["lock"][1]
    return found * (1 + ("twice" in STATE)) * (-1 if "negated" in STATE else 1)
lazy.register_fake(torch.empty_like)
LOADED = {"low": 0.0, "high": 0.0}
@torch.library.custom_op("own_ops::loading", mutates_args=())
def loading(x: torch.Tensor) -> torch.Tensor:
    if "library" not in LOADED:
        total = LOADED["path"] if "path" in LOADED else 0.0
        for name in ("low", "high"):
            total += LOADED[name]
        LOADED["library"] = (threading.Lock(), total)
    return x + LOADED["library"][1]
loading.register_fake(torch.empty_like)
large.register_fake(torch.empty_like)
plain.register_fake(torch.empty_like)
locked.register_fake(torch.empty_like)
""",
}


@pytest.fixture(scope="module")
def own_ops(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("modules")).joinpath("own_package").mkdir()
    for name, text in MODULES.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("own_ops")


@pytest.mark.parametrize("name", ["plain", "locked"])
def test_workers_see_what_the_script_sets_in_an_ops_modules(own_ops, name, monkeypatch):
    model, x, settings = Apply(getattr(own_ops, name)), torch.randn(4, 3), own_ops.settings
    changes = (
        (settings, "GAIN", 3.0),
        (settings, "SHIFT", 2.0),
        (settings.Limits, "most", 0.1),
        (own_ops, "POWER", 2),
    )
    with on(model, inline=False) as parallel:
        for change in changes:
            monkeypatch.setattr(*change)
            assert_same(parallel(x), eager(model, x))


@pytest.mark.parametrize("devices", ["cpu/2", pytest.param("cuda:0,cuda:0", marks=pytest.mark.gpu)])
def test_workers_see_large_values_and_those_beside_a_lock(own_ops, devices, monkeypatch):
    device, settings = "cpu" if devices == "cpu/2" else "cuda", own_ops.settings
    monkeypatch.setattr(Repeats, "has_time", lambda _: True)  # a pass must not start before they are compared
    model, x = Apply(own_ops.large), torch.randn(4, 3, device=device)
    changes = (
        lambda: monkeypatch.setattr(settings, "TABLE", torch.randn(2**19, device=device)),
        lambda: settings.TABLE.neg_(),
        lambda: settings.STORE.layer.bias.add_(1),
        lambda: monkeypatch.setitem(settings.GUARDED, "offsets", [1.0, 2.0]),
        lambda: monkeypatch.delitem(settings.GUARDED, "offsets"),
        lambda: monkeypatch.setattr(settings, "OPTIONAL", SimpleNamespace(table=torch.ones(2**19))),
        # The op reads only a tensor's `data`.
        lambda: monkeypatch.setattr(own_ops.own_helpers, "data", threading.Lock()),
    )
    model(x)  # it fills `LAZY` and `LOADER`
    monkeypatch.setitem(settings.LAZY, "gain", 2.0)
    monkeypatch.setattr(settings.LOADER, "gain", 3.0)
    with sw.parallelize(model, devices, strategy="dp", inline=False) as parallel:
        for change in changes:
            change()
            assert_same(parallel(x), eager(model, x))
        sent = dumps(own_ops.large)
        assert sent == dumps(own_ops.large)  # or each call would load its program again
        monkeypatch.setattr(settings, "BACKEND", threading.Lock())
        with pytest.raises(sw.Error, match=r"reads own_package\.settings\.BACKEND, which the script has set"):
            parallel(x)


def test_workers_see_the_scripts_entries_in_a_dict_that_the_op_fills(own_ops):
    model, x = Apply(own_ops.lazy), torch.randn(4, 3)
    own_ops.STATE["start_3"] = 5.0
    model(x)
    own_ops.STATE.update(gain_3=2.0, shift=3.0, negated=True)
    del own_ops.STATE["twice"]
    with on(model, inline=False) as parallel:
        for _ in range(2):
            assert_same(parallel(x), eager(model, x))


def test_a_worker_loads_its_library_with_the_scripts_entries(own_ops):
    model, x = Apply(own_ops.loading), torch.randn(4, 3)
    own_ops.LOADED.update(path=1.0, low=2.0, high=4.0)
    expected = model(x)
    with on(model, inline=False) as parallel:
        assert_same(parallel(x), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.fill_diagonal_(9.0),
        lambda x: x[0].mul_(2),
        lambda x: x.T[1:, 1].add_(1),
        lambda x: x[:1, 1:].zero_(),
    ],
)
def test_a_write_to_a_part_of_an_expanded_tensor_shows_in_all_its_copies(write):
    def function(x, layer):
        write(expanded := (source := layer(x).T.contiguous().T)[1].expand(3, 3))
        return expanded * 1, source

    model, x = Apply(function, layer=nn.Linear(3, 3)), torch.randn(4, 3)
    with on(model) as parallel:
        assert_same(parallel(x), eager(model, x))


def test_another_default_type_is_noticed():
    model, ids = Apply(lambda ids: ids / 2 * 3 + 1), torch.arange(6)
    with on(model) as parallel:
        try:
            for dtype in (torch.float32, torch.float64, torch.bfloat16):
                torch.set_default_dtype(dtype)
                assert_same(parallel(ids), eager(model, ids))
        finally:
            torch.set_default_dtype(torch.float32)


def test_ctrl_c_waits_for_an_import(tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text(
        f"import signal\nsignal.raise_signal({signal.SIGINT:d})\nlast = 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        import_whole("interrupted")
    assert sys.modules.pop("interrupted").last == 1


def test_noise_from_a_fixed_seed_is_the_same_in_every_call():
    def projected(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return x @ torch.randn(4, 4)

    with sw.parallelize(Apply(projected), "cpu") as parallel:
        assert torch.equal(first := parallel(torch.eye(4)), parallel(torch.eye(4))) and first.std() > 0.5
