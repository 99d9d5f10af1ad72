"""Turn a computation into a generator that pauses at each transfer. On a GPU it yields True after each launch."""

import contextlib
import functools
import math
import re
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.backends.background import Deferral
from shardwise.backends.fusible import segmented
from shardwise.backends.fusion import Fused, FusedWithSymbols, fused
from shardwise.backends.native import Native, Scratch
from shardwise.backends.segments import Segment, in_segments
from shardwise.backends.siblings import with_siblings_merged
from shardwise.base import torch_compat
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import EXACT, FAST, SLOT, Node, Op, Value, aten, map_leaves, tensors_in
from shardwise.ir.sizes import SCOPE, Size, Sizes, is_exactly, resolved
from shardwise.ir.text import Code, Names
from shardwise.kernels import cpu_matmul
from shardwise.kernels.deterministic import deterministically
from shardwise.kernels.library import KERNELS
from shardwise.kernels.paged import write_slots_
from shardwise.kernels.wide_matmul import add_matmul
from shardwise.lowering.native_ops import is_native
from shardwise.lowering.program import Computation, Instruction, Optimize, Start, Store, Wait, reads, writes
from shardwise.sharding.table import has_rule

LARGEST_FOLDED_CONSTANT = 2**16
_FILE_NAME = "<shardwise program>"

# The same ops through PyTorch's generated bindings, which take a third of the time to call.
_BINDINGS: dict[Op, Callable[..., Any]] = {
    aten.add.Tensor: torch.add,
    aten.addmm.default: torch.addmm,
    aten.cat.default: torch.cat,
    aten.expand.default: Tensor.expand,
    aten.index_copy_.default: Tensor.index_copy_,
    aten.mean.dim: torch.mean,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.permute.default: torch.permute,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.reshape.default: torch.reshape,
    aten.rsqrt.default: torch.rsqrt,
    aten.silu.default: torch.nn.functional.silu,
}

_CPU_MATMULS: dict[Op, Callable[..., Any]] = {
    aten.mm.default: cpu_matmul.matmul,
    aten.addmm.default: cpu_matmul.biased_matmul,
    add_matmul: cpu_matmul.add_matmul,
}
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor)
_WIDE_FLOATS = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Routine:
    """`start` takes a dict for the transfers' sources and results, the call's sizes, and the arguments' shards.

    `lines` says what each line of its source does. `constants` has the addresses of the tensors that it holds itself.
    """

    start: Callable[..., Generator[bool | None, None, tuple[Tensor, ...]]]
    lines: Sequence[str]
    constants: set[int]

    def finish(self, sizes: Sizes, *arguments: Tensor) -> tuple[Tensor, ...]:
        """The outputs of a computation without transfers."""
        running = self.start({}, sizes, *arguments)
        try:
            while True:
                next(running)
        except StopIteration as end:
            return end.value

    def culprit(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = (
            self.lines[frame.lineno - 2] for frame in frames if frame.filename == _FILE_NAME and frame.lineno
        )
        return next(lines, "the program")


def generate(
    computation: Computation,
    buffers: Mapping[str, Tensor],
    slots: Mapping[str, Tensor],
    torch_device: torch.device,
    fuse: bool,
    native: bool = False,
    deferral: Deferral | None = None,
    before_use: Callable[..., None] | None = None,
) -> Routine:
    """The routine holds its `buffers` from now on, and looks up its `slots` at each run.

    It calls `before_use` with each of those buffers, or a view of it, just before the first step that needs it.
    """
    known = {value: tensor.to(torch_device) for value, tensor in computation.constants.items()}
    instructions, known = fold_constants(computation.instructions, known, torch_device)
    late = {value: name for name, value in computation.state_inputs.items() if name.startswith(SLOT)}
    held = {value: buffers[name] for name, value in computation.state_inputs.items() if value not in late}
    instructions, held = fold_views(instructions, held)
    outputs = [output.value for output in computation.outputs]
    steps: Sequence[Instruction | Segment] = instructions

    def runner(segment: Segment) -> Any:
        if not fuse:
            return Native(segment, scratch=scratch)
        later = fused(segment, torch_device, computation.numerics)
        return _Deferred(later, deferral) if deferral else later

    scratch = Scratch()
    if fuse:
        steps = segmented(with_siblings_merged(instructions, held), outputs, torch_device)
    elif native:
        steps = in_segments(
            instructions,
            outputs,
            is_native,
            lambda nodes: not all(node.is_view for node in nodes),
        )

    writer = _Writer(torch_device, computation.numerics, runner)
    arguments = [argument.value for argument in computation.arguments]
    return _routine(writer, steps, arguments, outputs, known, held, late, slots, before_use)


def _routine(
    writer: "_Writer",
    steps: Sequence[Instruction | Segment],
    arguments: Sequence[Value],
    outputs: Sequence[Value],
    known: Mapping[Value, Tensor],
    held: Mapping[Value, Tensor],
    late: Mapping[Value, str],
    slots: Mapping[str, Tensor],
    before_use: Callable[..., None] | None = None,
) -> Routine:
    used = [_values(step) for step in steps]
    last_use = {value: index for index, values in enumerate(used) for value in values}
    last_use |= dict.fromkeys(outputs, len(steps))
    fixed = {value: tensor for value, tensor in {**known, **held}.items() if value in last_use}
    writer.scope |= {writer.names[value]: tensor for value, tensor in fixed.items()}
    lines = [f"def run(mail, sizes, {writer.listed(arguments)}):"]
    lookups = (f"{writer.literal(slots)}[{writer.literal(name)}]," for name in late.values())
    lines.append(f" [{writer.listed(list(late))}] = [{''.join(lookups)}]")
    unmet = set(held) if before_use else set()
    for index, (step, values) in enumerate(zip(steps, used, strict=True)):
        met = [value for value in values if value in unmet]
        unmet.difference_update(met)
        line = f" {writer.literal(before_use)}({writer.listed(met)});" if met else ""
        dead = [value for value in dict.fromkeys(values) if last_use[value] == index and value not in fixed]
        line += f" {writer.statement(step)}" + (f"; del {writer.listed(dead)}" if dead else "")
        launches = isinstance(step, Segment) or (isinstance(step, Node) and not step.is_view)
        pause = "; yield True" if launches and writer.torch_device.type == "cuda" else ""
        lines.append(line + ("; yield" if isinstance(step, Start) else pause))
    lines += [f" return ({writer.listed(outputs)})", " yield"]
    exec(compile("\n".join(lines), _FILE_NAME, "exec"), writer.scope)
    constants = {known[value].untyped_storage().data_ptr() for value in fixed if value in known}
    return Routine(writer.scope.pop("run"), ["the program", *map(_describe, steps)], constants)


class _Deferred:
    """Runs a segment op by op, until the deferral is over."""

    def __init__(self, later: Fused | FusedWithSymbols, deferral: Deferral) -> None:
        self.later, self.deferral, self.has_run, segment = later, deferral, False, later.segment
        writer = _Writer(later.torch_device, later.numerics, lambda _: None)
        self.unfused = _routine(writer, segment.nodes, segment.operands, segment.results, {}, {}, {}, {})
        self.no_sizes = () if segment.symbols else ((),)

    def __call__(self, *operands: Any) -> Any:
        if self.deferral.is_over:
            return self.later(*operands)
        if not self.has_run:
            self.has_run = True
            self.deferral.jobs |= self.later.jobs(*operands)
            if isinstance(self.later, FusedWithSymbols):
                self.later.is_patient = self.deferral.is_patient
        return self.unfused.finish(*self.no_sizes, *operands)


def fold_constants(
    instructions: Sequence[Instruction], constants: Mapping[Value, Tensor], torch_device: torch.device
) -> tuple[list[Instruction], dict[Value, Tensor]]:
    """Run the small nodes that depend on constants alone. Return the other instructions, and all known tensors."""
    rest, known = list[Instruction](), dict(constants)
    mutated = {step.operands[0] for step in instructions if isinstance(step, Node) and step.mutates}
    for step in instructions:
        is_constant = (
            isinstance(step, Node)
            and not (step.is_custom or step.symbols)
            and known.keys() >= set(step.operands)
        )
        if is_constant and all(
            value.nbytes <= LARGEST_FOLDED_CONSTANT and value not in mutated for value in writes(step)
        ):
            assert isinstance(step, Node)
            with contextlib.suppress(Exception):  # it fails again in the run, which names its module
                evaluate([step.on_device(torch_device)], known)
                continue
        rest.append(step)
    return rest, known


def fold_views(
    instructions: Sequence[Instruction], buffers: Mapping[Value, Tensor]
) -> tuple[list[Instruction], dict[Value, Tensor]]:
    """Make the views of buffers once. They stay valid, because buffers are written in place."""
    rest, held = list[Instruction](), dict(buffers)
    for step in instructions:
        if isinstance(step, Node) and step.is_view and len(step.operands) == 1 and step.operands[0] in held:
            source = held[step.operands[0]]
            if not step.symbols and (step.op is not aten.reshape.default or source.is_contiguous()):
                evaluate([step], held)
                continue
        rest.append(step)
    return rest, held


def _values(step: Instruction | Segment) -> tuple[Value, ...]:
    return (*step.operands, *step.results) if isinstance(step, Segment) else (*reads(step), *writes(step))


def _describe(step: Instruction | Segment) -> str:
    if isinstance(step, Segment):
        return f"the fused ops of {step.nodes[0].module or 'the model'}"
    if isinstance(step, Node):
        return f"{step.op} in {step.module or 'the model'}"
    return f"a transfer ({step.transfer.kind})" if isinstance(step, (Start, Wait)) else "a store"


class _Writer:
    """Writes the source, which holds only numbers and generated names. Everything else is passed in `scope`."""

    def __init__(self, torch_device: torch.device, numerics: str, runner: Callable[[Segment], Any]) -> None:
        self.torch_device, self.numerics, self.runner = torch_device, numerics, runner
        self.names = Names()
        self.scope: dict[str, Any] = dict(SCOPE)

    def listed(self, values: Sequence[Value]) -> str:
        return "".join(f"{self.names[value]}, " for value in values)

    def literal(self, item: Any) -> Any:
        if type(item) is Size:
            return Code(re.sub(r"\bs(\d+)\b", r"sizes[\1]", item.source))
        if item is None or type(item) in (Code, bool, int) or (type(item) is float and math.isfinite(item)):
            return item
        name = f"c{len(self.scope)}"
        self.scope[name] = item
        return Code(name)

    def statement(self, step: Instruction | Segment) -> str:
        names = self.names
        if isinstance(step, Segment):
            runner, sizes = self.literal(self.runner(step)), "sizes, " * bool(step.symbols)
            return f"[{self.listed(step.results)}] = {runner}({sizes}{self.listed(step.operands)})"
        if isinstance(step, Store):
            return f"{names[step.state_input]}.copy_({names[step.value]})"
        assert not isinstance(step, Optimize)
        if isinstance(step, Start):
            number, routing = step.transfer.number, step.transfer.routing
            return f"mail[{number}] = {names[step.transfer.source]}" + (
                f"; mail[~{number}] = {names[routing.ids]}" if routing else ""
            )
        if isinstance(step, Wait):
            return f"yield; {names[step.transfer.result]} = mail.pop({step.transfer.number})"
        call = self.call(step.on_device(self.torch_device))
        if step.is_custom:
            checked = f"{self.literal(_checked)}({call}, {self.literal(step)}, sizes)"
            return f"[{self.listed(step.results)}] = {checked}"
        if [str(returned.type) for returned in torch_compat.schema(step.op).returns] == ["Tensor"]:
            return f"{names[step.result]} = {call}"
        return f"[{self.listed(step.results)}] = {self.literal(tensors_in)}({call})"

    def call(self, node: Node) -> str:
        function = KERNELS.get(node.op) or _BINDINGS.get(node.op) or node.op
        if node.op in _CPU_MATMULS and self.torch_device.type == "cpu" and not node.kwargs:
            left, right = node.typical.operands[-2:]
            if cpu_matmul.suits(left.dtype, left.shape[0], right.shape[0], right.shape[1]):
                function = _CPU_MATMULS[node.op]
        if node.op is aten._to_copy.default:
            return f"{self.names[node.operands[0]]}.to({self.literal(node.result.dtype)})"
        if (
            node.op is aten.pow.Tensor_Scalar
            and is_exactly(node.args[1], 2)
            and node.operands[0].dtype in _WIDE_FLOATS
        ):
            return "{0}.mul({0})".format(self.names[node.operands[0]])
        if node.op is aten.slice.Tensor and is_exactly(node.args[4], 1):
            source, dim, start, *_ = node.args
            return (
                f"{self.names[source]}.narrow{map_leaves(self.literal, (dim, start, node.result.shape[dim]))}"
            )
        has_number = node.op in _ARITHMETIC and type(node.args[1]) in (int, float)
        if has_number and node.result.dtype in _WIDE_FLOATS:
            # PyTorch would wrap and convert the number at every call. Narrow types keep it unrounded.
            number = torch.tensor(node.args[1], dtype=node.result.dtype, device="cpu")
            node = node.with_args(other=number) if node.operands[0].dtype == number.dtype else node
        suffix = ".contiguous()" if _may_ignore_strides(node) else ""
        args, kwargs = map_leaves(
            self.literal, node.bind(Code(self.names[operand] + suffix) for operand in node.operands)
        )
        if self.numerics != FAST and _may_vary(node, self.numerics):
            function = functools.partial(deterministically, function)
        keywords = [f"**{kwargs!r}"] if kwargs else []
        return f"{self.literal(function)}({', '.join([*map(repr, args), *keywords])})"


def _may_ignore_strides(node: Node) -> bool:
    """A kernel may assume the dense strides that it gets in eager. Ops with a rule are tested on other strides."""
    if node.op.namespace == "aten":
        return not (has_rule(node.op) or node.is_view or node.mutates or node.op is aten.clone.default)
    return node.is_custom


def _may_vary(node: Node, numerics: str) -> bool:
    """Whether the order in which threads add, or write to one place, might show in the result."""
    if node.op.overloadpacket in (aten.index_copy, aten.index_copy_):
        return not is_exactly(node.arg("index").numel, 1)
    if node.op is write_slots_:  # only padding is written twice
        return False
    if numerics == EXACT:
        return node.op.overloadpacket in (aten.scatter, aten.index_put)
    return not (node.is_view or node.op in _BINDINGS or torch.Tag.pointwise in node.op.tags)


def _checked(returned: Any, node: Node, sizes: Sizes) -> list[Tensor]:
    """A wrong fake function or rule would otherwise make transfers read the wrong memory."""
    tensors = tensors_in(returned)
    actual, expected = (
        [(tuple(tensor.shape), tensor.dtype) for tensor in side]
        for side in (tensors, resolved(node.results, sizes))
    )
    if actual != expected:
        raise ValueError(f"it returned {actual}, but its fake function and its rule promise {expected}")
    return tensors
