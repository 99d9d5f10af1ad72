"""A call of a model, or a backward pass. Within it every op is recorded, also those that make tensors from nothing."""

import bisect
import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.base import torch_compat
from shardwise.base.errors import Error
from shardwise.base.garbage import collecting_rarely
from shardwise.capture.autocast import Autocast, bridged
from shardwise.capture.derivatives import differentiate
from shardwise.capture.handle import Handle, Storage, tape_of, view_of
from shardwise.capture.lazy import SERIALS, Lazy
from shardwise.capture.links import memory_id
from shardwise.capture.modes import THREAD, is_own_code, isolated
from shardwise.capture.on_host import is_dense
from shardwise.capture.randomness import streams_of
from shardwise.capture.signature import CPU, Signature
from shardwise.capture.tape import Tape
from shardwise.capture.torch_nn import call_as_eager_does
from shardwise.ir.graph import aten
from shardwise.kernels.hashing import draw_seed

TAPES = weakref.WeakSet[Tape]()  # those that want to hear of backward passes
MOST_MODULE_MARKS = 2**15


class Scope(torch_compat.TorchDispatchMode):
    """`device` is where its results say that they are. `refusal` is an error that the model may have caught."""

    def __init__(self, tape: Tape, device: torch.device, is_backward: bool = False) -> None:
        super().__init__()
        self.tape, self.device, self.is_backward = tape, device, is_backward
        self.path, self.may_read = "", True
        self.raises_in_caller = False  # whether the model's exceptions are to reach its caller as they are
        self.refusal: Error | None = None
        self.callers = {
            id(frame)
            for frame, _ in traceback.walk_stack(sys._getframe())
            if not is_own_code(frame.f_code.co_filename)
        }
        self.deferred: dict[int, Storage] = {}  # the plain tensors that await a write, by their memory
        self.seed: Lazy | None = None
        self._stream, self._tickets = 0, torch.Generator()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this would add costs a microsecond at every op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.tape.dispatch(self, op, args, kwargs)

    @contextlib.contextmanager
    def entered(self) -> Iterator["Scope"]:
        outer, THREAD.scope = THREAD.scope, self
        try:
            with self:
                yield self
            if self.refusal:
                raise self.refusal
            self.write_back()
        except Exception:
            if self.refusal:
                raise self.refusal from self.refusal.__cause__
            raise
        finally:
            THREAD.scope = outer
            self.discard_writes()

    def module(self) -> str:
        """An op of the backward pass belongs to the module whose op it differentiates."""
        if self.is_backward and not self.path and (node := torch_compat.current_autograd_node()):
            marks = self.tape.modules
            at = bisect.bisect_right(marks, torch_compat.autograd_number(node), key=itemgetter(0))
            return marks[at - 1][1] if at else ""
        return self.path

    def run_module(self, module: nn.Module, path: str, args: Any, kwargs: Any) -> Any:
        outer, self.path, marks = self.path, path, self.tape.modules if torch.is_grad_enabled() else []
        marks.append((torch_compat.next_autograd_number(), path))
        try:
            return call_as_eager_does(module, args, kwargs)
        finally:
            self.path = outer
            marks.append((torch_compat.next_autograd_number(), outer))

    def defers(self, storage: Storage) -> bool:
        """A write to a plain tensor waits for the end of the call, unless another tensor would show it."""
        if storage.link.is_loan or storage.tape is not self.tape:
            return False
        if self.deferred.get(memory := memory_id(storage.link.plain)) is not storage:
            views = (*self.tape.mirrors.values(), *self.tape.weight_mirrors.values())
            sharers = [view.storage for view in views if view.storage.link.memory == memory]
            if any(other is not storage for other in sharers):
                for other in sharers:
                    other.link.version = None
                return False
            self.deferred[memory] = storage
        return True

    def write_back(self, memory: int | None = None) -> None:
        keys = list(self.deferred) if memory is None else [memory] * (memory in self.deferred)
        self.tape.write_back([self.deferred[key] for key in keys])
        for key in keys:
            del self.deferred[key]

    def discard_writes(self) -> None:
        while self.deferred:
            self.tape.discard_write(self.deferred.popitem()[1])

    @property
    def has_drawn(self) -> bool:
        return self.seed is not None

    def use_seed(self, seed: int) -> None:
        """Give the random ops this seed, for as long as nothing else draws from PyTorch's generator or seeds it."""
        with isolated():
            self.seed, self._stream = self.tape.from_host(torch.tensor(seed, device=CPU)), 0
            self._tickets.set_state(torch.get_rng_state())

    def draw(self, signature: Signature) -> tuple[Lazy, int] | None:
        """The seed and the first stream of a random op. None means that PyTorch's generator is to draw it.

        Each op takes a ticket from that generator. So code that restores the generator's state, as checkpointing
        does, gets the same numbers again.
        """
        with isolated():
            state = torch.get_rng_state() if self.is_backward else None
            known = self.tape.draws.get(ticket := draw_seed())
            if known and (self.is_backward or known[0] == self.tape.call):
                return known[1:]
            if state is not None:
                torch.set_rng_state(state)
                return None
            if self.seed is None or ticket != draw_seed(self._tickets):
                self.use_seed(self.tape.agreed(ticket))
        assert self.seed is not None
        self.tape.draws[ticket] = self.tape.call, self.seed, self._stream
        self._stream += streams_of(signature.op)
        return self.tape.draws[ticket][1:]


@contextlib.contextmanager
def calling(tape: Tape, device: torch.device, autocast: Autocast, arguments: Any = ()) -> Iterator[Scope]:
    """A call of the model. The tensors in `arguments` become the first arguments of its graphs."""
    tape.call, tape.mirrors, tape.is_bridged = tape.call + 1, {}, autocast.kind == "cuda"
    tape.has_read = False
    del tape.modules[:-MOST_MODULE_MARKS]
    with collecting_rarely(), autocast.applied(), Scope(tape, device).entered() as scope:
        for position, tensor in enumerate(tensors_among(arguments)):
            if not isinstance(tensor, Handle) and is_dense(tensor):
                tape.mirror(tensor, position)
        yield scope


def tensors_among(item: Any) -> list[Tensor]:
    return [leaf for leaf in torch_compat.tree_leaves(item) if isinstance(leaf, Tensor)]


def with_handles(item: Any) -> Any:
    """Within a call: the item with handles for its tensors on a GPU, for which PyTorch would choose other ops."""
    if all(tensor.is_cpu for tensor in tensors_among(item)):
        return item
    return torch_compat.tree_map_only(
        Tensor, lambda given: given if given.is_cpu else aten.alias(given), item
    )


class AllAsHandles(TorchFunctionMode):
    """Does what `with_handles` does for every function, since the weights of an eager model stay plain tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._handles: dict[int, Tensor] = {}
        self._plain: dict[int, Tensor] = {}

    def _handle(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._handle, item))
        if isinstance(item, Handle) or not isinstance(item, Tensor) or not item.is_cuda or not is_dense(item):
            return item
        if id(item) not in self._handles:
            handle = self._handles[id(item)] = aten.alias(item)
            self._plain[id(handle)] = item
        return self._handles[id(item)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__set__" or not THREAD.scope:
            return function(*args, **(kwargs or {}))
        given, options = self._handle(args), {key: self._handle(item) for key, item in (kwargs or {}).items()}
        if given and given[0] is not args[0] and isinstance(given[0], Handle):
            if name == "__get__":
                return getattr(given[0], getattr(function.__self__, "__name__", "data"))
            function = vars(Handle).get(name, function)
        result = function(*given, **options)
        return self._plain.get(id(result), result)


def follow_backward(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the call of autograd's engine."""

    @functools.wraps(run_backward)
    def followed(roots: Any, seeds: Any, keeps: bool, *args: Any, **kwargs: Any) -> Any:
        outer, first_serial = THREAD.scope, next(SERIALS)
        handle = next((root for root in roots if isinstance(root, Handle)), None)
        tape = tape_of(handle) if handle is not None else outer and outer.tape
        root = tape.current(view_of(handle)) if tape and handle is not None else None
        is_plain = kwargs.get("accumulate_grad") and not (
            keeps or any(args) or torch_compat.count_dispatch_modes()
        )
        is_plain = (
            is_plain
            and len(roots) == 1
            and all(isinstance(tensor, Handle) and tape_of(tensor) is tape for tensor in (*roots, *seeds))
        )
        with contextlib.ExitStack() as stack:
            if tape:
                stack.enter_context(collecting_rarely())
                device = view_of(handle).device if handle is not None else CPU
                stack.enter_context(bridged(tape.is_bridged))
                stack.enter_context(Scope(tape, device, True).entered())
            if tape and is_plain and not outer:
                differentiate(tape, roots[0], seeds[0], first_serial, run_backward)
                returned = ()
            else:
                returned = run_backward(roots, seeds, keeps, *args, **kwargs)
        if kwargs.get("accumulate_grad") and not (outer and outer.is_backward):
            for other in [other for other in TAPES if other.latest > first_serial]:
                other.end_backward(root if other is tape else None, first_serial, bool(keeps))
        return returned

    return followed
