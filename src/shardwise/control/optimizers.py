"""What PyTorch's optimizers and its clipping do with handles.

Any optimizer works as it is, since its ops are recorded like all others. SGD, Adam and clipping by the norm are
recorded as one op for each weight instead, which is faster, and has the formulas that exact numerics promise.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.capture import special
from shardwise.capture.adoption import make_handle
from shardwise.capture.handle import Handle, tape_of, view_of, wrap
from shardwise.capture.lazy import Lazy
from shardwise.capture.links import WATCHED, note_unseen_write
from shardwise.capture.modes import THREAD, Patches, isolated
from shardwise.capture.on_host import is_dense
from shardwise.capture.signature import update_signature
from shardwise.control import gradients, placing, schedule
from shardwise.ir.graph import EXACT, aten
from shardwise.kernels.exact.norms import norm_of_bins, square_bins
from shardwise.kernels.optimizers import Adam, Sgd, adam_, sgd_

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COUNTS = WeakIdKeyDictionary()  # of the counts of steps that lie on a GPU, which would make the host wait


def controller_of(tensors: Sequence[Any]) -> Any:
    """The open controller of which all these are handles, if there is one."""
    tapes = {tape_of(tensor) if isinstance(tensor, Handle) else None for tensor in tensors}
    return tape if len(tapes) == 1 and getattr(tape := tapes.pop(), "is_open", False) else None


def _unscaled(value: Lazy) -> tuple[Lazy, list[Lazy], float]:
    """A gradient without the pending multiplications and widenings that a kernel can do as it reads it."""
    factors, scale = list[Lazy](), 1.0
    while (record := value.record) and record.operands and record.operands[0].meta.shape == value.meta.shape:
        op, (source, *others) = record.signature.op, record.operands
        is_product = op in (aten.mul.Tensor, aten.mul_.Tensor) and source.meta.dtype == value.meta.dtype
        # A narrow gradient is rounded after each multiplication, which only the last may skip.
        if (
            is_product
            and (value.meta.dtype.itemsize > 2 or (not factors and others))
            and not any(o.meta.shape for o in others)
        ):
            factors, scale = [*others, *factors], scale * (record.numbers[0] if record.numbers else 1)
        elif (
            op is aten._to_copy.default
            and source.meta.dtype in _FLOATS[:2]
            and value.meta.dtype == torch.float32
        ):
            return source, factors, scale
        else:
            break
        value = source
    return value, factors, scale


def _record_step(
    controller: Any, function: Any, written: Sequence[Tensor], gradient: Tensor, settings: Any
) -> None:
    views = list(map(view_of, written))
    value, factors, scale = _unscaled(
        controller.current(view_of(gradient) if isinstance(gradient, Handle) else controller.mirror(gradient))
    )
    read = [value, *factors]
    metas = tuple(view.meta for view in views), tuple(operand.meta for operand in read)
    operands = [*map(controller.current, views), *read]
    settings = replace(settings, scale=scale * settings.scale)
    record = controller.record(update_signature(function, *metas), operands, [settings])
    for index, view in enumerate(views):
        controller.write(view, Lazy(view.meta, record, index))
    torch.autograd.graph.increment_version(written)


def _stepping(step: Callable[..., None], count: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Patches a functional optimizer, whose first `count` arguments are lists with an item for each weight."""

    def patch(usual: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(usual)
        def patched(*lists: Any, **options: Any) -> None:
            rows = [
                [items[at] if at < len(items) else None for items in lists[:count]]
                for at in range(len(lists[0]))
            ]
            ours = [at for at, row in enumerate(rows) if len(lists) == count and _is_ours(row, options)]
            if not ours:
                return usual(*lists, **options)
            if options.get("found_inf") is None or not options["found_inf"].item():
                scale = -1.0 if options["maximize"] else 1.0
                scale /= 1 if options.get("grad_scale") is None else float(options["grad_scale"])
                for at in ours:
                    step(controller_of(rows[at][:1]), rows[at], options, scale)
                    lists[2][at : at + 1] = rows[at][2:3] if lists[2] else []
            if rest := sorted(set(range(len(rows))).difference(ours)):
                parts = [[items[at] for at in rest] if items else [] for items in lists]
                usual(*parts, **options)
                for at, state in zip(rest, parts[2], strict=False):
                    lists[2][at] = state

        return patched

    return patch


def _is_ours(row: Sequence[Any], options: dict[str, Any]) -> bool:
    weight, gradient, *state = row
    controller = controller_of([weight, *(tensor for tensor in state[:3] if tensor is not None)])
    is_usual = weight.dtype in _FLOATS and not options.get("differentiable")
    return bool(controller and is_usual and (isinstance(gradient, Handle) or is_dense(gradient)))


def _adam(controller: Any, row: list[Any], options: dict[str, Any], scale: float) -> None:
    weight, gradient, *moments, step = row
    weight = controller.masters.get(id(weight), weight)
    version, count = _COUNTS.get(step, (None, 0))
    count = (count if step.is_cuda and version == torch_compat.version(step) else int(step)) + 1
    step.fill_(count)
    if step.is_cuda:
        _COUNTS[step] = torch_compat.version(step), count
    rate, decay, first, second = (float(options[name]) for name in ("lr", "weight_decay", "beta1", "beta2"))
    epsilon, is_decoupled = float(options["eps"]), options.get("decoupled_weight_decay", False)
    settings = Adam(rate, decay, first, second, epsilon, is_decoupled, count, scale, controller.is_exact)
    _record_step(
        controller, adam_, [weight, *(moment for moment in moments if moment is not None)], gradient, settings
    )


def _sgd(controller: Any, row: list[Any], options: dict[str, Any], scale: float) -> None:
    weight, gradient, moment = row
    if is_first := bool(options["momentum"]) and moment is None:
        moment = row[2] = torch.zeros_like(weight)
    rate, decay, momentum, dampening = (
        float(options[name]) for name in ("lr", "weight_decay", "momentum", "dampening")
    )
    settings = Sgd(
        rate, decay, momentum, dampening, options["nesterov"], is_first, scale, controller.is_exact
    )
    _record_step(controller, sgd_, [weight, moment] if options["momentum"] else [weight], gradient, settings)


def total_norm(tensors: Sequence[Tensor]) -> Tensor | None:
    """The norm of these gradients, in float32 or wider. A backward pass has most likely computed it already."""
    controller = controller_of(tensors)
    if controller is None or THREAD.scope:
        return None
    values = [controller.current(view_of(tensor)) for tensor in tensors]
    parts = [_unscaled(value) for value in values]
    is_scaled_alike = len({(tuple(factors), scale) for _, factors, scale in parts}) == 1
    is_known = is_scaled_alike and all(part[0] in controller.store.norms or part[0].buffer for part in parts)
    with controller.working():
        norm = gradients.total_norm(controller, [part[0] for part in parts]) if is_known else None
        factors, scale = parts[0][1:] if norm else ([], 1)
        norm = norm or gradients.total_norm(controller, values)
    if norm is None:
        return _exact_norm(controller, values) if controller.is_exact else None
    for factor in factors:
        norm = controller.apply(aten.mul.Tensor, norm, controller.apply(aten.abs.default, factor))
    norm = controller.apply(aten.mul.Tensor, norm, abs(scale)) if scale != 1 else norm
    return wrap(controller.new_view(controller.apply(aten.clone.default, norm), view_of(tensors[0]).device))


def _exact_norm(controller: Any, gradients: Sequence[Lazy]) -> Tensor:
    """Of gradients that no program can take, on the host."""
    with isolated():
        bins = sum(square_bins(controller.read([gradient])[0].cpu()) for gradient in gradients)
        return wrap(controller.new_view(controller.from_host(norm_of_bins(bins))))


def scale_lazily(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    """Multiply gradients. That stays pending, since the optimizer's kernel does it as it reads them."""
    controller = controller_of(tensors)
    given: Any = view_of(factor) if isinstance(factor, Handle) else factor
    given = controller.current(controller.mirror(given)) if isinstance(given, Tensor) else given
    for tensor in tensors:
        view = view_of(tensor)
        if view.parent or view.storage.link or view.storage.before:
            tensor.mul_(factor)
            continue
        scaled = controller.apply(aten.mul.Tensor, view, given)
        if scaled.meta.dtype != view.meta.dtype:
            scaled = controller.apply(aten._to_copy.default, scaled, dtype=view.meta.dtype)
        view.storage.value = scaled
        controller.note(tensor)


def clipping_factor(limit: float, norm: Tensor) -> Tensor:
    return (torch.full_like(norm, limit) / (norm + 1e-6)).clamp(max=1.0)


def _getting_norm(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def get(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None
    ) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        norm = total_norm(tensors) if float(norm_type) == 2 else None
        if norm is None or (error_if_nonfinite and not norm.isfinite()):
            return usual(tensors, norm_type, error_if_nonfinite, foreach)
        dtype = functools.reduce(torch.promote_types, {tensor.dtype for tensor in tensors}).to_real()
        return norm if controller_of(tensors).is_exact else norm.to(dtype)

    return get


def _clipping(usual: Callable[..., None]) -> Callable[..., None]:
    def clipped(parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        tensors = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not controller_of([*tensors, total_norm]):
            return usual(parameters, max_norm, total_norm, foreach)
        with torch.no_grad():
            scale_lazily(tensors, clipping_factor(float(max_norm), total_norm))

    return clipped


def _unscale(tape: Any, op: Any, tensors: Sequence[Tensor], found: Tensor, factor: Tensor) -> Any:
    """What `GradScaler` calls. If the gradients' norm is finite, so are they."""
    if not controller_of(tensors):
        return NotImplemented
    norm = total_norm(tensors)
    may_overflow = norm is None or not norm.isfinite()
    if may_overflow and any(map(bool, [(~tensor.isfinite()).sum() for tensor in tensors])):
        found.fill_(1)
    scale_lazily(tensors, float(factor))
    return None


def check_exact_form(optimizer: optim.Optimizer, numerics: str) -> None:
    if numerics == EXACT and not isinstance(optimizer, (optim.SGD, optim.Adam)):
        raise Error(f"{type(optimizer).__name__} has no exact form; use SGD, Adam or AdamW")


def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    """State that the host made or loaded becomes handles. What a failed step must take back is noted."""
    earlier: dict[Any, list[tuple[Tensor, dict[str, Any], int]]] = {}
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if not (controller := controller_of([parameter])):
            continue
        state = optimizer.state.get(parameter, {})
        for key, item in state.items():
            if key == "step" or not isinstance(item, Tensor) or item.shape != parameter.shape:
                continue
            if tape_of(item) is not controller if isinstance(item, Handle) else is_dense(item):
                make_handle(controller, item)
        step = state.get("step")
        version = torch_compat.version(step) if type(step) is Tensor and not step.is_inference() else -1
        earlier.setdefault(controller, []).append((parameter, dict(state), version))
    for controller, states in earlier.items():
        check_exact_form(optimizer, controller.options.numerics)
        controller.optimizers.add(optimizer)
        controller.undos.append(functools.partial(_restore, optimizer, states))


def _restore(
    optimizer: optim.Optimizer, states: Sequence[tuple[Tensor, dict[str, Any], int]], _: Any
) -> None:
    for parameter, state, version in states:
        if version >= 0 and torch_compat.version(state["step"]) != version:
            with isolated():
                state["step"].sub_(1)
        optimizer.state.pop(parameter, None)
        optimizer.state.update({parameter: state} if state else {})


def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    controllers: dict[Any, None] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if controller := controller_of([parameter]):
                controllers[controller] = None
                if weight := view_of(parameter).storage.weight:
                    weight.usual_passes = weight.passes
            elif WATCHED and group.get("fused") and not isinstance(parameter, Handle):
                note_unseen_write(parameter)  # a fused kernel raises no version
    for controller in controllers:
        if not (controller.is_holding or THREAD.scope):
            commit_step(controller)


def commit_step(controller: Any) -> None:
    with controller.working():
        controller.raise_failure()
        schedule.settle(controller)
        placing.refresh_weights(controller)
    controller.without_collections.close()


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    special.HANDLERS[aten._amp_foreach_non_finite_check_and_unscale_.default] = _unscale


def _listed() -> list[tuple[Any, str, Callable[[Any], Any]]]:
    _register_hooks()
    return [
        (sys.modules[optim.Adam.__module__], "adam", _stepping(_adam, 6)),
        (sys.modules[optim.SGD.__module__], "sgd", _stepping(_sgd, 3)),
        (*torch_compat.TOTAL_NORM, _getting_norm),
        (*torch_compat.CLIP_WITH_NORM, _clipping),
    ]


PATCHES = Patches(_listed)
