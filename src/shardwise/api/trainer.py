"""`sw.Trainer`: the public methods of training, which hand their work to the package `train`."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn, optim

from shardwise.api.distributed import Folder, ModelController, attach
from shardwise.base.errors import Error
from shardwise.base.torch_compat import tree_leaves
from shardwise.capture.adoption import adopt_stored
from shardwise.capture.interrupts import import_whole
from shardwise.capture.modules import in_eval_mode, named_tensors, plain_model
from shardwise.capture.patches import PATCHES
from shardwise.capture.tape import Tape
from shardwise.capture.trace import Loss
from shardwise.cluster.parse import Devices
from shardwise.compiler.options import Options, opening
from shardwise.control import closing
from shardwise.control.controller import Controller
from shardwise.control.executors import early_executor
from shardwise.control.inference import infer
from shardwise.control.models import Attached, check_values
from shardwise.control.optimizers import check_exact_form
from shardwise.distributed.coordinator import Disagreement
from shardwise.ir.graph import INVARIANT
from shardwise.kernels.hashing import draw_seed
from shardwise.planner.plan import Plan
from shardwise.train import resume
from shardwise.train.optimizers import check_optimizer, named_groups
from shardwise.train.options import TrainingOptions, checked_clip_norm
from shardwise.train.precision import FIRST_SCALE, Precision
from shardwise.train.results import Result
from shardwise.train.runner import Progress, Runner

_REMEDY = "build the model and a `sw.Trainer` again, and load a checkpoint"


class Trainer(ModelController):
    """Trains a model on `devices`. A step equals the step on one device with the whole batch.

    `loss(model, batch)` returns a scalar, or a scalar and a dict of metrics. The default is `model(**batch).loss`.
    The options are those of `parallelize`. Use a trainer from one thread at a time.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        devices: Devices = "auto",
        *,
        loss: Loss | None = None,
        clip_norm: float | None = None,
        autocast: torch.dtype | None = None,
        seed: int | None = None,
        master_weights: bool | None = None,
        loss_scaling: bool | None = None,
        **options: Any,
    ) -> None:
        with opening("Trainer", devices, True, options) as chosen:
            training = TrainingOptions(loss, clip_norm, autocast, seed, master_weights, loss_scaling)
            model = plain_model(model)
            _check(model, optimizer, training, chosen)
            check_values(list(model.named_parameters()))  # before any worker starts
            controller = Controller(model, chosen, owns=True, remedy=_REMEDY)
            self._start(attach(controller, model, {}, None), model, optimizer, training)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: Folder,
        make_optimizer: Callable[[Any], optim.Optimizer],
        devices: Devices = "auto",
        *,
        prepare: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | str = "auto",
        revision: str | None = None,
        model_class: type | None = None,
        quantize: str | None = None,
        **options: Any,
    ) -> Self:
        """Train a Hugging Face checkpoint, of which each device reads only its own part.

        `prepare(model)` may change the model, or return one that wraps it. `make_optimizer(model)` follows it.
        """
        if not callable(make_optimizer):
            raise Error(
                "`make_optimizer` must be a function of the model, such as `lambda model: AdamW(model.parameters())`"
            )
        if quantize and not prepare:
            raise Error("`quantize` freezes the weights that it narrows; add adapters with `prepare`")
        training = TrainingOptions(*(options.pop(field.name, None) for field in fields(TrainingOptions)))
        with (
            opening("Trainer.from_pretrained", devices, True, options) as chosen,
            early_executor(chosen) as executor,
        ):
            import_whole("shardwise.hf.model")
            from shardwise.hf.model import open_pretrained

            model, stored = open_pretrained(name_or_folder, dtype, revision, model_class, quantize)
            loading = Tape()
            with PATCHES:
                adopt_stored(loading, stored)
                prepared = prepare(model.train()) if prepare else model.train()
                model = model if prepared is None else prepared
                if not isinstance(model, nn.Module):
                    raise Error(f"`prepare` must return the model or None, not a {type(model).__name__}")
                _check(model, optimizer := make_optimizer(model), training, chosen)
                controller, trainer = (
                    Controller(model, chosen, executor, owns=True, remedy=_REMEDY),
                    cls.__new__(cls),
                )
                attached = attach(controller, model, {}, (os.fspath(name_or_folder), revision))
            trainer._start(attached, model, optimizer, training)
        return trainer

    def _start(
        self, attached: Attached, model: nn.Module, optimizer: optim.Optimizer, training: TrainingOptions
    ) -> None:
        super().__init__(attached, model)
        self.clip_norm, self._autocast = checked_clip_norm(training.clip_norm), training.autocast
        seed = draw_seed() if training.seed is None else int(training.seed)
        seed = attached.controller.coordinator.gather("draws a seed", seed)[0]
        # A model that the user has built trains as in eager, without master weights.
        usual = Precision(attached.origin is not None, loss_scaling=True, scale=FIRST_SCALE, good_steps=0)
        self._runner = Runner(attached, model, optimizer, training, seed, usual)

    @property
    def optimizer(self) -> optim.Optimizer:
        """Its `param_groups` are read at every step."""
        return self._runner.optimizer

    @property
    def steps(self) -> int:
        return self._runner.progress.steps

    @property
    def plan(self) -> Plan:
        """The plan of the latest step."""
        if self._runner.plan is None:
            raise Error(
                "there is no plan before the first step; take one, or use `sw.plan` with `train=True`"
            )
        return self._runner.plan

    def step(self, batch: Any = None, weight: float = 1.0) -> Result:
        """Add `weight` times the batch's gradients to the accumulated ones, clip them and apply the optimizer.

        It does not wait. Without a batch it applies what was accumulated, and gives the weighted sum of those losses.
        """
        with self._calling("step"):
            return self._runner.train(batch, _checked_weight(weight), False, self.clip_norm)

    def accumulate(self, batch: Any, weight: float = 1.0) -> Result:
        """Add `weight` times the batch's gradients to those that the next `step` applies."""
        with self._calling("accumulate"):
            return self._runner.train(batch, _checked_weight(weight), True, None)

    def evaluate(self, batch: Any) -> Result:
        """The loss and the metrics in eval mode."""
        return self._call("evaluate", lambda: self._runner.evaluate(batch))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the model returns in eval mode, with the latest weights."""
        return self._run_function(None, *args, **kwargs)

    def _run_function(self, function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        """As `Parallel._run_function`, in eval mode."""
        with self._inferring("the model"), in_eval_mode(self.model):
            return infer(self._attached, self.model, args, kwargs, at_once=True, function=function)()

    def generate(self, inputs: Tensor | None = None, **arguments: Any) -> Tensor:
        """As `Parallel.generate`, with the latest weights."""
        from shardwise.serve.generate import generate

        with self._inferring("generate"), in_eval_mode(self.model):
            return generate(self.model, self._attached, inputs, arguments)

    def state_dict(self) -> dict[str, Any]:
        """Whole tensors on the CPU, under the model's own keys."""
        return self._call("state_dict", lambda: self._weights().state_dict())

    def sync(self, optimizer: bool = False) -> None:
        """Make the model's tensors ordinary until the trainer's next call; with `optimizer`, also the optimizer's."""
        with self._calling("sync(optimizer=True)" if optimizer else "sync or close"):
            closing.park(
                self._attached, tree_leaves(list(self.optimizer.state.values())) if optimizer else ()
            )

    def save(self, folder: Folder, extra: Any = None) -> None:  # type: ignore[override]
        """Keep all that resuming needs. `extra` may hold JSON values and tensors."""
        with self._calling("save"):
            weights, (seed, steps, draws, losses) = self._weights(), vars(self._runner.progress).values()
            if losses:
                raise Error("accumulated gradients are not saved; call `step` before `save`")
            run = replace(
                resume.BLANK,
                steps=steps,
                seed=seed,
                draws=draws,
                precision=self._runner.precision,
                extra=extra,
            )
            resume.save(weights, self.optimizer, run, folder)

    def load(self, folder: Folder) -> Any:  # type: ignore[override]
        """Resume from a checkpoint of any devices and strategy, and return its `extra`."""
        with self._calling("load"):
            saved = resume.load(self._weights(), self.optimizer, folder)
            self._runner.resume(Progress(saved.seed, saved.steps, saved.draws), saved.precision)
        return saved.extra

    def _close(self, keeps_values: bool) -> None:
        """The copies of the model that share its workers end with it."""
        for other in [model for model in self._controller.models if model is not self._attached]:
            other.detach()
            other.is_open = False
            self._controller.models.discard(other)
        if not (
            self._attached.is_open and self._controller.is_open and self._controller.coordinator.size > 1
        ):
            return super()._close(keeps_values)
        failures = list[Error]()
        # Ranks that were in another call get the `Disagreement` too, and most likely close next.
        for _ in range(2):
            try:
                self._call("close", lambda: None)
                break
            except Error as error:
                failures.append(error)
        else:
            keeps_values &= not isinstance(failures[-1], Disagreement)
        with contextlib.suppress(Error) if failures else contextlib.nullcontext():
            super()._close(keeps_values)
        if failures:
            raise failures[0]

    @contextlib.contextmanager
    def _inferring(self, what: str) -> Iterator[None]:
        """Invariant numerics promise the bits of a step, so the step's autocast applies too."""
        options = self._controller.options
        with self._calling(what), contextlib.ExitStack() as stack:
            if self._autocast and options.numerics == INVARIANT:
                stack.enter_context(torch.autocast(options.cluster.torch_device.type, self._autocast))
            yield

    def _announcing(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._controller.coordinator.call(what)

    def __repr__(self) -> str:
        return f"<Trainer of {super().__repr__()[1:-1]}, after {self.steps} steps>"


def _check(model: nn.Module, optimizer: Any, training: TrainingOptions, chosen: Options) -> None:
    training.check()
    checked_clip_norm(training.clip_norm)
    check_optimizer(optimizer)
    check_exact_form(optimizer, chosen.numerics)
    named_groups(optimizer, named_tensors(model))
    chosen.coordinator.agree(
        "makes a trainer", lambda: training.facts(optimizer), "pass the same arguments on all"
    )


def _checked_weight(weight: Any) -> float:
    if not isinstance(weight, (numbers.Real, Tensor)) or torch.as_tensor(weight).numel() != 1:
        raise Error(f"weight={weight!r} is not a number")
    return float(weight)
