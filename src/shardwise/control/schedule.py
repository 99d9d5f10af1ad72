"""Decide when recorded ops run, and in which way.

They run when Python reads a value, and at the natural ends: a call without gradients, a backward pass, and an
optimizer's step. A pass of a model is planned and compiled. Element-wise ops run on the shards as they come, small
ones run on the host, and any others become a program without a search.
"""

import contextlib
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from shardwise.base.errors import Error
from shardwise.capture.handle import Handle, view_of
from shardwise.capture.lazy import AT_REST, Lazy, Record, Trace
from shardwise.capture.modes import THREAD, model_line
from shardwise.capture.scope import tensors_among
from shardwise.control import gradients, host_ops, lone_reads, passes, ranks, shard_ops
from shardwise.control.contents import check, fail, fetched
from shardwise.control.work_queue import is_from_earlier_work

if TYPE_CHECKING:
    from shardwise.control.controller import Controller

# To fetch this much and compute on the host takes less time than a program would to compile.
LARGEST_ON_HOST = 2**22
# After so many calls of one module without a backward pass, none is expected, and their results are computed.
MOST_WAITING_CALLS = 8


def is_pending(value: Lazy) -> bool:
    return value.record is not None and value.record.call != AT_REST


class Living:
    """The pending values that a living handle has. Python holds the handles of `held`, and autograd any others."""

    def __init__(self, controller: "Controller") -> None:
        self.all: dict[Lazy, None] = {}
        self.held: dict[Lazy, None] = {}
        self.differentiable: set[Lazy] = set()
        for handle, is_held in controller.pending_handles():
            value = view_of(handle).storage.value
            self.all[value] = None
            if is_held and is_pending(value):
                self.held[value] = None
            if handle.requires_grad:
                self.differentiable.add(value)
        self.written = [storage.value for storage in list(controller.written) if is_pending(storage.value)]
        self.all |= dict.fromkeys(self.written)


def fetch(controller: "Controller", values: Sequence[Lazy]) -> list[Tensor]:
    scope = THREAD.scope
    with controller.working():
        for value in values:
            check(value)
        is_in_call, is_backward = scope is not None, bool(scope and scope.is_backward)
        if controller.coordinator.control_group:
            return lone_reads.fetch(controller, values, is_in_call, is_backward)
        if any(value.buffer and value.buffer.is_sum for value in values):
            gradients.settle_sums(controller)
        if targets := (wanted := [value for value in dict.fromkeys(values) if value.record]):
            if is_pass(controller, found := Trace(wanted)):
                targets = targets_of_read(controller, found, wanted, is_in_call, is_backward)
            compute_read(controller, targets, wanted, is_backward)
        return fetched(controller, values)


def targets_of_read(
    controller: "Controller", found: Trace, wanted: Sequence[Lazy], is_in_call: bool, is_backward: bool
) -> list[Lazy]:
    """A backward pass will compute again what autograd alone holds, so only what Python holds is kept for it."""
    living = Living(controller)
    if is_in_call or living.differentiable:
        controller.breaks[model_line(traceback.extract_stack(sys._getframe()))] = None
    # What was chosen from rounded numbers, such as an expert, might come out differently a second time.
    inexact = found.reaching({source for source in found.sources if source.meta.dtype.is_floating_point})
    choices = [
        value for value in living.all if value.record in inexact and not value.meta.dtype.is_floating_point
    ]
    also = living.all if is_backward else (*living.held, *choices)
    return list(dict.fromkeys([*wanted, *(value for value in also if value.record in found.found)]))


def compute_read(
    controller: "Controller", targets: Sequence[Lazy], wanted: Sequence[Lazy], is_backward: bool
) -> None:
    found = Trace(targets)
    checks = checks_within(controller, found) if _needs_devices(controller, found) else []
    if not is_pass(controller, found):
        return compute(controller, targets, delivered=wanted, checks=checks)
    may_train = not is_backward and Living(controller).differentiable
    recipes = {value: value.record for value in targets if may_train and value.meta.dtype.is_floating_point}
    compute(controller, targets, delivered=wanted, checks=checks)
    _keep_recipes(controller, recipes)
    controller.rechecks = checks if recipes else []


def _keep_recipes(controller: "Controller", recipes: Mapping[Lazy, Record | None]) -> None:
    for value, record in recipes.items():
        if value.record is None and not value.failure:
            value.recipe = record
            controller.recipes.add(value)


def forget_recipes(controller: "Controller") -> None:
    """What they start from is about to change, or no backward pass will come for them."""
    for value in list(controller.recipes):
        value.recipe = None
    controller.recipes.clear()
    controller.rechecks = []


def is_pass(controller: "Controller", found: Trace) -> bool:
    return (
        controller.is_open
        and any(record.signature.is_heavy and record.is_inside for record in found.records)
        and _needs_devices(controller, found)
    )


def _needs_devices(controller: "Controller", found: Trace) -> bool:
    return any(source.host is None or controller.is_parameter(source) for source in found.sources)


def suits_host(found: Trace) -> bool:
    size = sum(source.meta.nbytes for source in found.sources if source.host is None)
    return size <= LARGEST_ON_HOST or all(record.call == AT_REST for record in found.records)


def checks_within(controller: "Controller", found: Trace) -> list[Record]:
    """The assertions that need no heavy op beyond those of the trace."""

    def is_cheap(assertion: Record) -> bool:
        needed = Trace((), [assertion], recomputes=found.recomputes).records
        return all(record in found.found or not record.signature.is_heavy for record in needed)

    calls = {record.call for record in found.records if record.is_inside}
    return [assertion for assertion in controller.checks if assertion.call in calls and is_cheap(assertion)]


@contextlib.contextmanager
def failing(
    controller: "Controller", targets: Iterable[Lazy], checks: Collection[Record] = ()
) -> Iterator[None]:
    """If the block cannot compute these values, no later one tries again."""
    try:
        yield
    except Exception as error:
        if not is_from_earlier_work(error):
            for value in filter(is_pending, targets):
                if value.record and value.record.is_inside:
                    controller.failed_calls[value.record.call] = error
                fail(value, error)
            controller.checks = [assertion for assertion in controller.checks if assertion not in checks]
            recover(controller)
        raise
    controller.checks = [assertion for assertion in controller.checks if assertion not in checks]


def compute(
    controller: "Controller",
    targets: Sequence[Lazy],
    *,
    delivered: Sequence[Lazy] = (),
    checks: Collection[Record] = (),
    as_pass: bool = False,
    commits: bool = False,
) -> None:
    """Start to compute values. The `delivered` ones come to the host. With `commits`, writes are in place."""
    with failing(controller, targets, checks):
        found = readable(controller, Trace(targets, checks))
        targets = [value for value in dict.fromkeys(targets) if value.record]
        if not (targets or checks):
            return
        if (as_pass and controller.is_open) or is_pass(controller, found):
            if _take_updates_out(controller, found, targets):
                return compute(controller, targets, delivered=delivered, checks=checks, as_pass=as_pass)
            found = pass_trace(controller, targets, checks) if controller.parts else found
            return passes.run_pass(controller, found, targets, delivered)
        is_placed = controller.is_open and any(source.buffer for source in found.sources)
        if not is_placed or (not commits and suits_host(found)):
            return host_ops.run_on_host(controller, found, targets)
        first = shard_ops.needed_first(controller, found, targets)
        if first or checks:
            compute_whole(controller, first, checks, delivered)
        shard_ops.run_on_shards(controller, [value for value in targets if value.record], commits)


def compute_whole(
    controller: "Controller",
    targets: Sequence[Lazy],
    checks: Collection[Record],
    delivered: Sequence[Lazy] = (),
) -> None:
    """On the host or as one program."""
    if _take_updates_out(controller, Trace(targets, checks), targets):
        targets = [value for value in targets if value.record]
    found = Trace(targets, checks)
    if suits_host(found):
        host_ops.run_on_host(controller, found, targets)
    else:
        passes.run_small(controller, targets, checks, delivered)


def _take_updates_out(controller: "Controller", found: Trace, targets: Sequence[Lazy]) -> bool:
    """No graph holds an optimizer's step, so the first ones in a trace run by themselves. Returns whether any did."""
    updates = [record for record in found.records if record.signature.is_update]
    if not updates:
        return False
    values = dict.fromkeys([*targets, *(operand for record in found.records for operand in record.operands)])
    results = [value for value in values if value.record and value.record.signature.is_update]
    later = found.reaching(set(results))
    first = [value for value in results if value.record not in later]
    compute(controller, [operand for value in first for operand in value.record.operands])  # type: ignore[union-attr]
    shard_ops.run_on_shards(controller, first, False)
    _take_updates_out(controller, Trace(targets), targets)
    return True


def pass_trace(
    controller: "Controller",
    targets: Sequence[Lazy],
    checks: Collection[Record] = (),
    recomputes: bool = False,
) -> Trace:
    """A part of an earlier result is computed first, since each step is likely to take another."""
    found = readable(controller, Trace(targets, checks, recomputes=recomputes))
    parts = sorted((part for part in controller.parts if part.record in found.found), key=order_of)
    for part in parts:
        controller.parts.discard(part)
    if parts := [part for part in parts if part not in targets]:
        compute(controller, parts)
    return Trace(targets, checks, recomputes=recomputes) if parts else found


def readable(controller: "Controller", found: Trace) -> Trace:
    """The trace, once all its sources can be read."""
    for source in found.sources:
        check(source)
    if any(source.buffer and source.buffer.is_sum for source in found.sources):
        gradients.settle_sums(controller)
    return found


def preserve(controller: "Controller", doomed: Collection[Lazy], known: Collection[Lazy]) -> None:
    """Compute every living value that needs one of those whose buffers are about to be overwritten.

    Those in `known` are computed by the work that overwrites them.
    """
    forget_recipes(controller)
    living = [value for value in Living(controller).all if value not in known]
    found = Trace(living, controller.checks, known=known)
    reached = found.reaching(doomed) if any(source in doomed for source in found.sources) else set()
    checks = [assertion for assertion in controller.checks if assertion in reached]
    compute_by_call(controller, [value for value in living if value.record in reached], checks)


def compute_by_call(controller: "Controller", values: Sequence[Lazy], checks: Sequence[Record] = ()) -> None:
    """One graph for each call, so that equal calls share a program."""
    by_call = defaultdict[int, tuple[list[Lazy], list[Record]]](lambda: ([], []))
    for value in lone_reads.common(controller, without_failures(controller, values)):
        by_call[value.record.call][0].append(value)  # type: ignore[union-attr]
    for assertion in checks:
        by_call[assertion.call][1].append(assertion)
    for _, (targets, own_checks) in sorted(by_call.items()):
        compute(controller, targets, checks=own_checks)


def without_failures(controller: "Controller", values: Sequence[Lazy]) -> list[Lazy]:
    """A value that needs a failed one fails too, which is raised only if it is read."""
    found = Trace(values)
    if failed := [source for source in found.sources if source.failure]:
        reached = found.reaching(set(failed))
        for value in [value for value in values if value.record in reached]:
            fail(value, failed[0].failure)  # type: ignore[arg-type]
        discard_failed_writes(controller)
    return [value for value in values if value.record]


def discard_failed_writes(controller: "Controller") -> None:
    failed = [storage for storage in controller.written if storage.value.failure]
    if any(storage.weight for storage in failed):
        cancel_step(controller)
    for storage in failed:
        controller.discard_write(storage)


def cancel_step(controller: "Controller") -> None:
    """If an optimizer's step is pending, undo its writes and what it has counted."""
    for storage in list(controller.written) if controller.undos else ():
        if not (storage.value.record and storage.value.record.is_inside):
            controller.discard_write(storage)
    while controller.undos:
        controller.undos.pop()(Error("the step was not taken"))


def _fail_rest_of_calls(controller: "Controller") -> None:
    """A traceback may keep a failed call's other values alive. To compute those would fail some later step."""
    failed, controller.failed_calls = controller.failed_calls, {}
    for value in filter(is_pending, Living(controller).all if failed else ()):
        if value.record and value.record.is_inside and value.record.call in failed:
            fail(value, failed[value.record.call])
    controller.checks = [assertion for assertion in controller.checks if assertion.call not in failed]


def recover(controller: "Controller") -> None:
    """After a failure, undo the writes that depend on it, and drop the gradients that it has spoiled."""
    _fail_rest_of_calls(controller)
    without_failures(controller, [storage.value for storage in controller.written])
    discard_failed_writes(controller)
    controller.checks = [
        assertion
        for assertion in controller.checks
        if not any(s.failure for s in Trace((), [assertion]).sources)
    ]
    for weight in controller.store.weights.values():
        parameter = weight.tensor()
        if parameter is not None and parameter.is_leaf and isinstance(parameter.grad, Handle):
            sources = Trace([view_of(parameter.grad).storage.value]).sources
            parameter.grad = None if any(source.failure for source in sources) else parameter.grad


def settle(controller: "Controller") -> None:
    """Commit the writes made outside calls, and compute what Python holds unless it awaits a backward pass."""
    lone_reads.attend(controller)
    living = Living(controller)
    found = Trace([*living.held, *living.written], controller.checks)
    inside = {record for record in found.records if record.is_inside}
    waiting = found.following(inside)
    has_source = found.reaching(found.sources)
    writes = [value for value in living.written if not value.record.is_inside]  # type: ignore[union-attr]
    writes = [value for value in writes if value.record in has_source or value.weight]
    others = [value for value in living.held if value.record not in waiting and value.record in has_source]
    checks = [assertion for assertion in controller.checks if assertion not in waiting]
    targets = without_failures(controller, list(dict.fromkeys([*writes, *others])))
    commit(controller, lone_reads.common(controller, targets), checks)


def commit(controller: "Controller", targets: Sequence[Lazy], checks: Collection[Record] = ()) -> None:
    wanted = set(targets)
    doomed = {storage.before for storage in controller.written if storage.value in wanted and storage.before}
    if doomed := {value for value in doomed if value.buffer}:
        preserve(controller, doomed, wanted)
    if targets or checks:
        compute(controller, targets, checks=checks, commits=True)
    for storage in [storage for storage in controller.written if not (storage.value.record or storage.link)]:
        controller.mark_committed(storage)
    controller.undos.clear()


def begin_call(controller: "Controller", module: object) -> None:
    controller.check_open()
    controller.recall_loans()
    settle(controller)
    controller.calls_waiting[id(module)] += 1
    if controller.calls_waiting[id(module)] > MOST_WAITING_CALLS:
        compute_held(controller)
    controller.breaks = {}


def abandon_call(controller: "Controller") -> None:
    """Undo what the latest call and its backward pass have left pending: writes, assertions and gradients."""
    with controller.lock:
        for storage in [storage for storage in controller.written if _is_of_call(controller, storage.value)]:
            controller.discard_write(storage)
        controller.checks = [
            assertion for assertion in controller.checks if assertion.call != controller.call
        ]
        controller.calls_waiting.clear()
        for weight in controller.store.weights.values():
            view = gradients.gradient_of(controller, weight)
            if view is not None and _is_of_call(controller, view.storage.value):
                weight.tensor().grad = None  # type: ignore[union-attr]


def compute_held(controller: "Controller") -> None:
    """Stop waiting for a backward pass. If one does come, it computes the calls again."""
    living = Living(controller)
    recipes = {value: value.record for value in living.held if value in living.differentiable}
    compute_by_call(controller, list(dict.fromkeys([*living.held, *living.written])), list(controller.checks))
    _keep_recipes(controller, recipes)


def results_of_call(controller: "Controller", returned: object) -> list[Lazy]:
    """What the call that is ending has left to Python. A lone view is all that is kept of its storage.

    A rank may hold a value that the others lack. What the call has `returned` must be the same on all.
    """
    lone_reads.attend(controller)
    views = defaultdict(list)
    for handle, is_held in controller.pending_handles():
        if is_held and _is_of_call(controller, view_of(handle).storage.value):
            views[view_of(handle).storage].append(handle)
    for storage, (first, *others) in views.items():
        view = view_of(first)
        is_alone = all(view_of(other) is view for other in others) and not (storage.link or storage.before)
        if is_alone and view.parent and view.meta.nbytes <= storage.value.meta.nbytes:
            controller.rebase(view)
    held = [view_of(handles[0]).storage.value for handles in views.values()]
    written = [storage.value for storage in controller.written if _is_of_call(controller, storage.value)]
    controller.calls_waiting.clear()
    results = {*held, *written}
    if controller.coordinator.control_group:
        needed = {view_of(item).storage.value for item in tensors_among(returned) if isinstance(item, Handle)}
        results = {*ranks.shared(controller, sorted(results, key=order_of)), *results & needed}
    return sorted(results, key=order_of)


def _is_of_call(controller: "Controller", value: Lazy) -> bool:
    return value.record is not None and value.record.call == controller.call and value.record.is_inside


def end_call(
    controller: "Controller", call: int, targets: Sequence[Lazy], delivered: Sequence[Lazy] = ()
) -> None:
    """Run a call that needs no gradients."""
    checks = [assertion for assertion in controller.checks if assertion.call == call]
    compute(controller, targets, delivered=delivered, checks=checks, as_pass=True)
    controller.mirrors = {key: view for key, view in controller.mirrors.items() if view.storage.before}


def order_of(value: Lazy) -> tuple[int, int]:
    """The order in which a call made its results, which is the same in every equal call."""
    record = value.record or value.recipe
    return (record.serial, value.index) if record else (-1, 0)
