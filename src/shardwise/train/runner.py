"""A trainer's step, which is the plain loop's: the loss, its backward pass, clipping and the optimizer."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.base.garbage import collecting_rarely
from shardwise.capture.autocast import Autocast
from shardwise.capture.handle import Handle, view_of
from shardwise.capture.lazy import Lazy, Trace
from shardwise.capture.modes import naming_the_line
from shardwise.capture.modules import in_eval_mode, named_tensors
from shardwise.capture.scope import with_handles
from shardwise.capture.signature import CPU
from shardwise.capture.trace import default_loss, loss_and_metrics
from shardwise.compiler.compiler import OptimizerNeeds
from shardwise.control import optimizers, schedule
from shardwise.control.backward import Hint
from shardwise.control.batches import device_of, refuse_meta, whole_batch
from shardwise.control.models import Attached
from shardwise.control.work_queue import Skipped
from shardwise.ir.graph import aten
from shardwise.planner.plan import Plan
from shardwise.train.optimizers import named_groups, needs_of, step_facts
from shardwise.train.options import TrainingOptions, checked_clip_norm
from shardwise.train.precision import Masters, Precision
from shardwise.train.results import Result


@dataclass(frozen=True)
class Progress:
    """`draws` counts the batches that have drawn from `seed`. `losses` are the weighted ones since the last step."""

    seed: int
    steps: int = 0
    draws: int = 0
    losses: tuple[tuple[Tensor, float, torch.device], ...] = ()

    @property
    def next_seed(self) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {self.draws}".encode()).digest()[:7])


def plain(batch: Any) -> Any:
    """Make a dict of a tokenizer's result."""
    is_tokenized = isinstance(batch, Mapping) and type(batch).__name__ in ("BatchEncoding", "BatchFeature")
    return dict(batch) if is_tokenized else batch


class Runner:
    def __init__(
        self,
        attached: Attached,
        model: nn.Module,
        optimizer: optim.Optimizer,
        training: TrainingOptions,
        seed: int,
        usual: Precision,
    ) -> None:
        """`usual` is the precision where the user has set none."""
        self.attached, self.controller = attached, attached.controller
        self.model, self.optimizer = model, optimizer
        self.precision, self._is_scaled = replace(usual, **training.precision), False
        self.progress, self.plan = Progress(seed), self.controller.options.plan
        self._training, self._masters = training, Masters(optimizer)
        self._accumulating_plan: Plan | None = None
        self._seed: Lazy | None = None  # of the latest recording, unless its Python has chosen another

    def _whole(self, batch: Any) -> tuple[Any, Autocast]:
        """The batch of all ranks, and its autocast: the trainer's own, or else the caller's."""
        options = self.controller.options
        refuse_meta(batch := plain(batch), "the batch")
        batch, torch_device = whole_batch(batch, options), options.cluster.torch_device
        autocast = Autocast(torch_device.type, self._training.autocast or Autocast.at(torch_device).dtype)
        return batch, autocast

    @contextlib.contextmanager
    def recording(self, batch: Any, autocast: Autocast) -> Iterator[tuple[Tensor, dict[Any, Tensor]]]:
        """Record the loss. The block runs within that call, and if it fails the call has had no effect."""
        users_generator = torch.get_rng_state()
        try:
            with self.attached.calling(self.model, "", batch, autocast) as scope:
                torch.default_generator.manual_seed(self.progress.next_seed)
                scope.use_seed(self.progress.next_seed)
                seed = scope.seed
                with naming_the_line():
                    loss, metrics = loss_and_metrics(
                        (self._training.loss or default_loss)(self.model, with_handles(batch))
                    )
                self._seed = seed if scope.seed is seed else None
                yield loss if isinstance(loss, Handle) else aten.alias(loss), metrics
        except BaseException:
            schedule.abandon_call(self.controller)
            raise
        finally:
            torch.set_rng_state(users_generator)

    def evaluate(self, batch: Any) -> Result:
        batch, autocast = self._whole(batch)
        with in_eval_mode(self.model), torch.inference_mode(False), torch.no_grad():
            loss, metrics = self.forward(batch, autocast)
        self.controller.finish()
        return Result(self.controller, None, loss, metrics, device_of(batch, self.attached.device))

    def forward(self, batch: Any, autocast: Autocast) -> tuple[Tensor, dict[Any, Tensor]]:
        controller = self.controller
        with self.recording(batch, autocast) as recorded, controller.working():
            schedule.end_call(controller, controller.call, schedule.results_of_call(controller, recorded))
        return recorded

    def train(self, batch: Any, weight: float, accumulates: bool, clip_norm: float | None) -> Result:
        """Start a step, or only add its gradients to the sums. A step without a batch applies the sums."""
        controller, clip_norm, before = self.controller, checked_clip_norm(clip_norm), self.progress
        controller.coordinator.agree(
            "steps",
            lambda: step_facts(named_groups(self.optimizer, named_tensors(self.model)), clip_norm),
            "set the same on all",
        )
        is_empty = batch is None and not accumulates
        if is_empty and not (before.losses and weight == 1):
            fault = "has no batch for `weight` to apply to" if before.losses else "has no gradients"
            raise Error(
                f"`step` {fault}; pass a batch, or give the batches and their weights to `accumulate`"
            )
        weights = [
            weight
            for group in self.optimizer.param_groups
            for weight in group["params"]
            if weight.requires_grad
        ]
        if not weights:
            raise Error("none of the optimizer's parameters requires a gradient; unfreeze some")
        if not before.losses:  # gradients that the user's own code has left
            self.optimizer.zero_grad()
        metrics: dict[Any, Tensor] = {}
        with torch.inference_mode(False), collecting_rarely():
            if is_empty:
                loss = torch.stack([share * part for part, share, _ in before.losses]).sum()
                torch_device, plan = before.losses[-1][2], self._accumulating_plan
            else:
                batch, autocast = self._whole(batch)
                loss, metrics = self._gradients(
                    batch, autocast, weights, Hint(accumulates, weight, self._needs)
                )
                torch_device, plan = device_of(batch, self.attached.device), self.attached.latest_plan()
            norm = None if accumulates else self._update(weights, clip_norm)
        if accumulates:
            losses = (*before.losses, (loss, weight, torch_device))
            self.progress = replace(before, draws=before.draws + 1, losses=losses)
            self._accumulating_plan = plan
        else:
            self.progress = Progress(before.seed, before.steps + 1, before.draws + (not is_empty))
            self.plan = plan
        work = controller.queue.add_undo(partial(self._undo, before))
        return Result(controller, work, loss, metrics, torch_device, norm, self._is_scaled)

    def _undo(self, before: Progress, failure: BaseException) -> None:
        self.progress = replace(before, losses=())
        if before.losses and isinstance(
            cause := failure.__cause__ if isinstance(failure, Skipped) else failure, Error
        ):
            cause.args = (f"{cause}; the accumulated gradients were dropped",)

    def _needs(self) -> OptimizerNeeds:
        tensors = {name: weight.tensor() for name, weight in self.controller.store.weights.items()}
        names = {id(tensor): name for name, tensor in tensors.items()}
        groups = [
            {**group, "params": [names[id(weight)] for weight in group["params"] if id(weight) in names]}
            for group in self.optimizer.param_groups
        ]
        needs = needs_of(self.optimizer, groups)
        return needs.with_masters(tensors) if self.precision.master_weights else needs  # type: ignore[arg-type]

    def _gradients(
        self, batch: Any, autocast: Autocast, weights: Sequence[Tensor], hint: Hint
    ) -> tuple[Tensor, dict[Any, Tensor]]:
        """Under `static=True`, a step that repeats the earlier ones runs no Python."""
        attached, controller = self.attached, self.controller
        is_simple = not (hint.accumulates or self.progress.losses or self._is_scaled) and hint.weight == 1
        if not (is_simple and (of_call := attached.static_key(self.model, batch, trains=True))):
            return self._backward(batch, autocast, weights, hint)
        key = of_call, autocast, *map(id, weights)
        seed = torch.tensor(self.progress.next_seed, device=CPU)
        if replayed := attached.replayed(key, self.model, "", (batch, seed)):
            return replayed.result
        generators = _host_generators()
        result = self._backward(batch, autocast, weights, hint)
        is_same_call = of_call == attached.static_key(self.model, batch, trains=True)
        if self._seed and is_same_call and generators == _host_generators():
            with controller.working():
                controller.replays.note_training(key, result, weights, self._seed)
        return result

    def _backward(
        self, batch: Any, autocast: Autocast, weights: Sequence[Tensor], hint: Hint
    ) -> tuple[Tensor, dict[Any, Tensor]]:
        controller = self.controller
        with torch.enable_grad(), self.recording(batch, autocast) as (loss, metrics):
            if self.precision.loss_scaling and not (self._is_scaled or self.progress.losses):
                self._is_scaled = _has_float16(loss)
        factor = self.precision.scale if self._is_scaled else 1.0
        gradients = [
            view_of(weight.grad).storage.value if isinstance(weight.grad, Handle) else weight.grad
            for weight in weights
        ]
        is_weighed_later = all(isinstance(weight, Handle) for weight in weights) and all(
            gradient is None or getattr(getattr(gradient, "buffer", None), "is_sum", False)
            for gradient in gradients
        )
        if not is_weighed_later:  # only the program's own sums can take a weight
            factor, hint = factor * hint.weight, hint._replace(weight=1.0)
        del gradients
        seed = (
            None
            if factor == 1 and not self._is_scaled
            else torch.tensor(factor, dtype=torch.float32).to(loss.dtype)
        )
        try:
            controller.hint = hint
            with naming_the_line(), Autocast().applied(), self._freezing_all_but(weights):
                loss.backward(seed)
        except BaseException as failure:
            schedule.abandon_call(controller)
            if all(weight.grad is None for weight in weights):
                self._undo(self.progress, failure)
            raise
        finally:
            controller.hint = None
        if all(weight.grad is None for weight in weights):
            raise Error(
                "the loss depends on none of the optimizer's parameters; check `loss` and the optimizer"
            )
        return loss.detach(), metrics

    @contextlib.contextmanager
    def _freezing_all_but(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Nothing would ever clear the gradient of a parameter that the optimizer lacks."""
        own, tensors = (
            set(map(id, weights)),
            (weight.tensor() for weight in self.controller.store.weights.values()),
        )
        others = [t for t in tensors if t is not None and id(t) not in own and t.requires_grad and t.is_leaf]
        try:
            for tensor in others:
                tensor.requires_grad_(False)
            yield
        finally:
            for tensor in others:
                tensor.requires_grad_(True)

    @torch.no_grad()
    def _update(self, weights: Sequence[Tensor], clip_norm: float | None) -> Tensor:
        """Returns the norm of the gradients. If they have overflowed, no weight changes."""
        controller, precision = self.controller, self.precision
        weights = [weight for weight in weights if weight.grad is not None]
        try:
            controller.is_holding, controller.hint = True, Hint(False, 1.0, self._needs)
            norm = _total_norm(weights)
            if self._is_scaled:
                self.precision = precision.after(scaled_norm := float(norm))
                norm = norm * (1 / precision.scale)
            if not self._is_scaled or scaled_norm < torch.inf:
                with self._masters.in_place(weights, precision.master_weights, self._is_scaled) as masters:
                    controller.masters = masters
                    if self._is_scaled:
                        _scale(weights, 1 / precision.scale)
                    if clip_norm is not None:
                        _scale(weights, optimizers.clipping_factor(clip_norm, norm))
                    with naming_the_line():
                        self.optimizer.step()
            else:
                torch_compat.mark_stepped(self.optimizer)
            self.optimizer.zero_grad()
            optimizers.commit_step(controller)
        except BaseException:
            with controller.working():
                schedule.cancel_step(controller)
            self.optimizer.zero_grad()
            self.progress, self.precision = replace(self.progress, losses=()), precision
            raise
        finally:
            controller.is_holding, controller.hint, controller.masters = False, None, {}
        return norm

    def resume(self, progress: Progress, saved: Precision) -> None:
        """Go on from a checkpoint."""
        self.optimizer.zero_grad()
        self.progress, self._is_scaled = progress, False
        self.precision = replace(saved, **self._training.precision)


def _host_generators() -> bytes:
    """The states of the generators whose draws no recording shows."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _has_float16(loss: Tensor) -> bool:
    tape = view_of(loss).storage.tape
    signatures = {
        record.signature for record in Trace([tape.current(view_of(loss))], recomputes=True).records
    }
    return any(
        meta.dtype == torch.float16 for found in signatures for meta in (*found.inputs, *found.results)
    )


def _total_norm(weights: Sequence[Tensor]) -> Tensor:
    gradients: list[Any] = [weight.grad for weight in weights]
    if (norm := optimizers.total_norm(gradients)) is not None:
        return norm
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    wide = [torch.promote_types(gradient.dtype, torch.float32) for gradient in dense]
    norms = [
        torch.linalg.vector_norm(gradient, dtype=dtype).cpu()
        for gradient, dtype in zip(dense, wide, strict=True)
    ]
    return torch.linalg.vector_norm(torch.stack(norms))


def _scale(weights: Sequence[Tensor], factor: Tensor | float) -> None:
    gradients: list[Any] = [weight.grad for weight in weights]
    for gradient in (gradient for gradient in gradients if not isinstance(gradient, Handle)):
        gradient.mul_(float(factor))
    if handles := [gradient for gradient in gradients if isinstance(gradient, Handle)]:
        optimizers.scale_lazily(handles, factor)
