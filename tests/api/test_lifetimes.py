"""What `sw.distribute` leaves of a model: while it runs, at `close`, after Ctrl-C and under other wrappers."""

import collections
import copy
import gc
import itertools
import pickle
import random
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers as tf
from torch import nn

import shardwise as sw
from models import build
from scripts import Net, read, rows
from shardwise.capture.handle import view_of
from steps import batch_for, sgd, trainable


def on(model, **options):
    return sw.distribute(model, "cpu/2", **{"strategy": "tp", "inline": True, **options})


def step(model, optimizer, given):
    model(given).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_the_model_stays_the_same_object_and_is_ordinary_after_close():
    twin, given = copy.deepcopy(model := Net()), rows()
    weights, earlier, optimizer = list(model.parameters()), model.state_dict(), sgd(model)
    model.first.weight.note = "mine"
    with sw.controller(on(model)):
        assert type(model) is Net and all(map(torch.Tensor.is_same_size, weights, model.parameters()))
        step(model, optimizer, given)
        (scores := model(given)).sum().backward()
    step(twin, sgd(twin), given)
    twin(given).sum().backward()
    assert list(map(id, weights)) == list(map(id, model.parameters())) and model.first.weight.note == "mine"
    assert {type(weight) for weight in weights} == {nn.Parameter}
    moments = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert {type(tensor) for tensor in (scores, *moments, *earlier.values(), weights[0].grad)} == {
        torch.Tensor
    }
    torch.testing.assert_close([earlier, weights[0].grad], [twin.state_dict(), twin.first.weight.grad])
    with pytest.raises(sw.Error, match="not distributed"):
        sw.controller(model)


def test_the_caller_holds_no_copy_and_a_step_leaves_nothing_to_the_garbage_collector():
    model, counts = Net(), []
    memory, optimizer = weakref.ref(model.second.weight.untyped_storage()), sgd(model)
    with sw.controller(on(model, strategy="dp,zero=3")) as controller:
        gc.disable()
        try:
            for _ in range(4):
                step(model, optimizer, rows())
                controller._controller.finish()
                counts.append(len(controller._controller.executor.buffers[0]))
        finally:
            gc.enable()
        assert memory() is None and counts[1] == counts[3]


def test_moving_the_model_changes_only_the_device_that_it_names():
    with sw.controller(model := on(Net())):
        step(model, optimizer := sgd(model), rows())
        before = dict(sw.controller(model)._controller.executor.buffers[0])
        step(model.to("cuda:7"), sgd(model), rows())
        assert {str(tensor.device) for tensor in (model(rows()), model.first.weight)} == {"cuda:7"}
        step(model.cpu(), optimizer, rows())
        assert (
            sw.controller(model)._controller.executor.buffers[0]["second.weight"] is before["second.weight"]
        )


def test_a_large_result_stays_on_the_devices_and_feeds_another_model():
    first, second, given = Net(130), Net(), rows(400)
    expected = second(first(given))
    with sw.controller(on(first)) as one, sw.controller(on(second)) as other, torch.no_grad():
        scores = second(hidden := first(given))
        assert one._controller is other._controller and view_of(hidden).storage.value.host is None
        torch.testing.assert_close(read(scores), expected)


def test_the_weights_outlive_a_dropped_model():
    twin, given = copy.deepcopy(model := Net()), rows()
    step(on(model, inline=False), sgd(model), given)
    state = model.state_dict()
    del model
    gc.collect()
    step(twin, sgd(twin), given)
    torch.testing.assert_close(read(state), twin.state_dict())


@pytest.mark.parametrize("place", ["forward", "backward", "optimizer"])
def test_ctrl_c_loses_nothing(place):
    twin, given = copy.deepcopy(model := Net()), rows()
    optimizer, register = (
        sgd(model),
        {
            "forward": lambda hook: model.second.register_forward_hook(hook),
            "backward": lambda hook: model.second.weight.register_hook(hook),
            "optimizer": lambda hook: optimizer.register_step_pre_hook(hook),
        }[place],
    )
    with sw.controller(on(model, inline=False)):
        step(model, optimizer, given)
        with register(lambda *_: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            step(model, optimizer, given)
        optimizer.zero_grad()
        step(model, optimizer, given)
    optimizer = sgd(twin)
    for _ in range(2):
        step(twin, optimizer, given)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


# Its file is no file of the user's, so that the signal seems to arrive in the function that is being called.
INTERRUPTING = """
def watch(frame, event, _):
    if event == "call" and not next(countdown):
        signal.raise_signal(signal.SIGINT)
"""


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick_cases(0)
def test_ctrl_c_at_any_moment(seed):
    model, draw, given = on(Net(), strategy="dp,zero=1"), random.Random(seed), rows()
    optimizer = sgd(model)
    with torch.enable_grad(), sw.controller(model):
        for _ in range(3):
            step(model, optimizer, given)
        for _ in range(25):
            exec(
                INTERRUPTING, names := {"signal": signal, "countdown": itertools.count(-draw.randrange(8000))}
            )
            with pytest.raises(KeyboardInterrupt):
                try:
                    sys.setprofile(names["watch"])
                    while True:
                        step(model, optimizer, given)
                finally:
                    sys.setprofile(None)
            optimizer.zero_grad()
            twin = Net()
            twin.load_state_dict(read(model.state_dict()))
            torch.testing.assert_close(read(model(given)), twin(given))
    assert type(torch.ones(2) + 1) is torch.Tensor and all(
        weight.isfinite().all() for weight in model.parameters()
    )


def test_an_untypical_first_call_does_not_decide_the_layouts():
    def stack():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(3)))

    twin, given = copy.deepcopy(model := stack()), rows(4096, 512)
    typical = sw.plan(twin, given, "cpu/2", train=True, loss=lambda model, x: model(x).square().mean())
    with sw.controller(on(model, strategy="auto")) as controller:
        with torch.no_grad():
            model(given[:1])
        first = controller.plan
        step(model, sgd(model), given)
        assert first.weights != controller.plan.weights == typical.weights
    step(twin, sgd(twin), given)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_checkpoint_by_name_with_save_load_and_export(folder, tmp_path):
    twin, batch = build("llama"), batch_for("llama")
    with sw.controller(
        model := sw.distribute(folder, "cpu/2", strategy="dp,zero=3", inline=True)
    ) as controller:
        optimizers = sgd(model), sgd(twin)

        def steps():
            for own, optimizer in zip((model, twin), optimizers, strict=True):
                own(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        steps()
        controller.save(tmp_path / "saved", optimizers[0], {"epoch": 3})
        model(**batch).loss.backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
        assert controller.load(tmp_path / "saved", optimizers[0]) == {"epoch": 3}
        steps()
        controller.export(tmp_path / "exported")
        model.save_pretrained(tmp_path / "plain")
    for name in ("exported", "plain"):
        torch.testing.assert_close(
            type(twin).from_pretrained(tmp_path / name).state_dict(), twin.state_dict()
        )


def test_a_checkpoint_keeps_extra_state(tmp_path):
    class Counting(Net):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    with sw.controller(model := on(Counting())) as controller:
        model.count = 7
        controller.save(tmp_path)
        model.count = 0
        controller.load(tmp_path)
    assert model.count == 7


def test_a_checkpoint_keeps_what_an_optimizer_adds_to_its_state_dict(tmp_path):
    class Slowing(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, 0.1, momentum=0.9)
            self._history = {"steps": 0, "rates": torch.zeros(0)}

        def step(self):
            self._history = {"steps": self._history["steps"] + 1, "rates": torch.rand(2)}
            self.param_groups[0]["lr"] = 0.1 / self._history["steps"]
            super().step()

        def state_dict(self):
            return super().state_dict() | {"history": self._history}

        def load_state_dict(self, state):
            self._history = state.pop("history")
            super().load_state_dict(state)

    def run(resumes):
        torch.manual_seed(0)
        with sw.Trainer(
            model := Net(),
            optimizer := Slowing(model.parameters()),
            "cpu/2",
            strategy="tp",
            inline=True,
            loss=lambda model, x: model(x).square().mean(),
        ) as trainer:
            if resumes:
                trainer.load(tmp_path)
            else:
                trainer.step(rows())
                trainer.save(tmp_path)
            history = optimizer._history
            return history, [trainer.step(torch.randn_like(rows())).loss for _ in range(3)]

    torch.testing.assert_close(run(False), run(True))


def test_a_wrapper_shares_its_optimizers_state_after_a_load(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, base):
            super().__init__(base.param_groups, base.defaults)
            self.base, self.state, self.param_groups = base, base.state, base.param_groups
            self.recent = collections.deque([1.5], 4)

        def state_dict(self):
            return self.base.state_dict() | {"recent": self.recent, "schedule": abs}

        def load_state_dict(self, state):
            self.base.load_state_dict(state)
            self.recent = state["recent"]

    with sw.controller(model := on(Net())) as controller:
        saved, loaded = (Wrapper(torch.optim.Adam(model.parameters())) for _ in range(2))
        model(rows()).sum().backward()
        saved.base.step()
        saved.recent.append(2.5)
        controller.save(tmp_path, saved)
        controller.load(tmp_path, loaded)
        assert (loaded.recent, loaded.recent.maxlen) == (
            saved.recent,
            4,
        ) and loaded.base.state is loaded.state
        torch.testing.assert_close(*(read(own.base.state_dict()["state"]) for own in (saved, loaded)))


def test_an_optimizer_keeps_its_arrays_and_types(tmp_path):
    class Clipping(torch.optim.SGD):
        def __init__(self, weights, dtype, norms):
            super().__init__([{"params": weights, "state_dtype": dtype}], lr=0.1)
            self.norms = norms

        def state_dict(self):
            return super().state_dict() | {"norms": self.norms}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.norms = state["norms"]

    with sw.controller(model := on(Net())) as controller:
        saved = Clipping(model.parameters(), torch.bfloat16, np.array([[0.1, np.nan, 3]], np.float32).T)
        loaded = Clipping(model.parameters(), torch.float32, np.zeros(0))
        controller.save(tmp_path, saved, extra=np.random.RandomState(3).get_state())
        generator = np.random.RandomState()
        generator.set_state(controller.load(tmp_path, loaded))
    np.testing.assert_array_equal(loaded.norms, saved.norms, strict=True)
    assert loaded.param_groups[0]["state_dtype"] is torch.bfloat16
    assert generator.rand() == np.random.RandomState(3).rand()


def test_a_pickled_model_is_an_ordinary_one():
    with sw.controller(model := on(trainable("llama"))):
        twin = pickle.loads(pickle.dumps(model))
        assert {type(weight) for weight in twin.parameters()} == {nn.Parameter}
        torch.testing.assert_close(twin.state_dict(), read(model.state_dict()))


def test_other_wrappers_are_refused(tmp_path):
    with sw.controller(model := on(trainable("llama"))):
        with pytest.raises(sw.Error, match="distributed already"):
            on(model)
        with pytest.raises(sw.Error, match="DataParallel cannot wrap"):
            nn.DataParallel(model)
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
        try:
            with pytest.raises(sw.Error, match="DistributedDataParallel cannot wrap"):
                nn.parallel.DistributedDataParallel(model)
        finally:
            torch.distributed.destroy_process_group()


def test_the_trainer_of_transformers_sees_one_device(tmp_path):
    trainer_class, sizes = tf.Trainer, []
    with sw.controller(model := on(trainable("llama"))):
        for own in (model, trainable("llama")):
            arguments = tf.TrainingArguments(tmp_path, per_device_train_batch_size=2, use_cpu=True)
            arguments._n_gpu = 4
            sizes.append(trainer_class(own, arguments).args.train_batch_size)
    assert sizes == [2, 8]


def test_the_models_own_except_cannot_hide_what_is_refused():
    class Forgiving(Net):
        def forward(self, given):
            try:
                return given * torch.special.zeta(self.first(given) + 5, 2).sum().item()
            except Exception:
                return given

    with sw.controller(model := on(Forgiving(), numerics="exact")), pytest.raises(sw.Error, match="zeta"):
        model(rows())
