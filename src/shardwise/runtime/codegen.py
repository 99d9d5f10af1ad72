"""Turn a program into a Python generator, which pauses before each wait."""

import contextlib
import math
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise.graph.evaluate import evaluate
from shardwise.graph.ir import SUM, Node, Op, Value, aten, leaves, map_leaves
from shardwise.graph.text import Code, Names
from shardwise.kernels.library import KERNELS
from shardwise.lowering.program import Instruction, Optimize, Program, Start, Store, Wait, reads, writes
from shardwise.runtime.fusion import Fused, Segment, segmented
from shardwise.runtime.transport import Channel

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

_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor)
_WIDE_FLOATS = (torch.float32, torch.float64)

Run = Generator[None, None, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Routine:
    """`start` takes the shards of the arguments. `lines` says what each line of its source does.

    `transfers` has, by line, the calls that move data. `memory` has the addresses of its weights and constants.
    """

    start: Callable[..., Run]
    lines: Sequence[str]
    transfers: Mapping[int, tuple[Callable[[Tensor], Any], Value]]
    memory: set[int]

    def failed_line(self, error: BaseException) -> int | None:
        frames = traceback.extract_tb(error.__traceback__)
        return next(
            (frame.lineno - 2 for frame in frames if frame.filename == _FILE_NAME and frame.lineno), None
        )

    def culprit(self, error: BaseException) -> str:
        line = self.failed_line(error)
        return "the program" if line is None else self.lines[line]

    def release_peers(self, error: BaseException, place: torch.device) -> bool:
        """After an op has failed, do the remaining transfers on zeros. Returns whether that was possible."""
        line = self.failed_line(error)
        if line is None or line in self.transfers:
            return False
        for call, value in (each for later, each in self.transfers.items() if later > line):
            call(torch.zeros(value.shape, dtype=value.dtype, device=place))
        return True


def generate(
    program: Program,
    residents: Mapping[str, Tensor],
    channels: Sequence[Channel],
    place: torch.device,
    fuse: bool,
    optimize: Callable[..., Sequence[Tensor]] | None = None,
) -> Routine:
    known = {value: tensor.to(place) for value, tensor in program.constants.items()}
    instructions = _fold_constants(program.instructions, known, place)
    held = {value: residents[name] for name, value in program.residents.items()}
    instructions = _fold_views(instructions, held)
    outputs = [value for value, _ in program.outputs]
    steps = segmented(instructions, outputs, place) if fuse else instructions

    writer = _Writer(channels, place, optimize)
    used = [_values(step) for step in steps]
    last_use = {value: index for index, values in enumerate(used) for value in values}
    last_use |= dict.fromkeys(outputs, len(steps))
    fixed = {value: tensor for value, tensor in (known | held).items() if value in last_use}
    writer.scope |= {writer.names[value]: tensor for value, tensor in fixed.items()}
    lines = [f"def run({writer.listed([value for value, _ in program.arguments])}):"]
    for index, (step, values) in enumerate(zip(steps, used, strict=True)):
        dead = [value for value in dict.fromkeys(values) if last_use[value] == index and value not in fixed]
        lines.append(f" {writer.statement(step)}" + (f"; del {writer.listed(dead)}" if dead else ""))
    lines += [f" return ({writer.listed(outputs)})", " yield"]
    exec(compile("\n".join(lines), _FILE_NAME, "exec"), writer.scope)
    transfers = {
        line: (writer.end_of(step), step.transfer.source)
        for line, step in enumerate(steps)
        if isinstance(step, (Start, Wait))
    }
    kept = [*(known[value] for value in fixed if value in known)]
    kept += [tensor for name, tensor in residents.items() if not name.startswith(SUM)]
    memory = {tensor.untyped_storage().data_ptr() for tensor in kept}
    return Routine(writer.scope.pop("run"), [_describe(step) for step in steps], transfers, memory)


def _fold_constants(
    instructions: Sequence[Instruction], known: dict[Value, Tensor], place: torch.device
) -> list[Instruction]:
    """Run the small nodes that depend on constants alone, and return the rest."""
    rest: list[Instruction] = []
    mutated = {
        each.operands[0] for each in instructions if isinstance(each, Node) and each.op._schema.is_mutable
    }
    for each in instructions:
        is_constant = isinstance(each, Node) and not each.is_custom and known.keys() >= set(each.operands)
        if is_constant and all(
            value.nbytes <= LARGEST_FOLDED_CONSTANT and value not in mutated for value in writes(each)
        ):
            assert isinstance(each, Node)
            with contextlib.suppress(Exception):  # it fails again in the run, which names its module
                evaluate([each.on_device(place)], known)
                continue
        rest.append(each)
    return rest


def _fold_views(instructions: Sequence[Instruction], held: dict[Value, Tensor]) -> list[Instruction]:
    """Make the views of residents once. They stay true, because residents are written in place."""
    rest: list[Instruction] = []
    for each in instructions:
        if isinstance(each, Node) and each.is_view and len(each.operands) == 1 and each.operands[0] in held:
            source = held[each.operands[0]]
            if each.op is not aten.reshape.default or source.is_contiguous():
                evaluate([each], held)
                continue
        rest.append(each)
    return rest


def _values(step: Instruction | Segment) -> tuple[Value, ...]:
    return (*step.operands, *step.results) if isinstance(step, Segment) else (*reads(step), *writes(step))


def _describe(step: Instruction | Segment) -> str:
    if isinstance(step, Segment):
        return f"the fused ops of {step.nodes[0].module or 'the model'}"
    if isinstance(step, Node):
        return f"{step.op} in {step.module or 'the model'}"
    if isinstance(step, Optimize):
        return "the optimizer"
    return "a store" if isinstance(step, Store) else f"a transfer ({step.transfer.kind})"


class _Writer:
    """Only numbers and names of its own reach the source. Everything else is passed in `scope`."""

    def __init__(self, channels: Sequence[Channel], place: torch.device, optimize: Any) -> None:
        self.channels, self.place, self.optimize = channels, place, optimize
        self.names = Names()
        self.scope: dict[str, Any] = {}

    def listed(self, values: Sequence[Value]) -> str:
        return "".join(f"{self.names[value]}, " for value in values)

    def literal(self, item: Any) -> Any:
        if item is None or type(item) in (Code, bool, int) or (type(item) is float and math.isfinite(item)):
            return item
        name = f"c{len(self.scope)}"
        self.scope[name] = item
        return Code(name)

    def end_of(self, step: Start | Wait) -> Callable[[Tensor], Any]:
        channel = self.channels[step.transfer.number]
        return channel.start if isinstance(step, Start) else channel.wait

    def statement(self, step: Instruction | Segment) -> str:
        names = self.names
        if isinstance(step, Segment):
            fused = self.literal(Fused(step, self.place))
            return f"[{self.listed(step.results)}] = {fused}({self.listed(step.operands)})"
        if isinstance(step, Store):
            return f"{names[step.resident]}.copy_({names[step.value]})"
        if isinstance(step, Optimize):
            lists = f"[{self.listed(step.weights)}], [{self.listed(step.gradients)}]"
            call = f"{self.literal(self.optimize)}({self.literal(step.names)}, {lists}, {names[step.norm]})"
            return f"[{self.listed(step.results)}] = {call}"
        if isinstance(step, (Start, Wait)):
            call = f"{self.literal(self.end_of(step))}({names[step.transfer.source]})"
            return call if isinstance(step, Start) else f"yield; {names[step.transfer.result]} = {call}"
        call = self.call(step.on_device(self.place))
        if step.is_custom:
            return f"[{self.listed(step.results)}] = {self.literal(_checked)}({call}, {self.literal(step)})"
        if [str(each.type) for each in step.op._schema.returns] == ["Tensor"]:
            return f"{names[step.result]} = {call}"
        return f"[{self.listed(step.results)}] = {self.literal(_tensors)}({call})"

    def call(self, node: Node) -> str:
        function = KERNELS.get(node.op) or _BINDINGS.get(node.op) or node.op
        if node.op is aten._to_copy.default:
            return f"{self.names[node.operands[0]]}.to({self.literal(node.result.dtype)})"
        if node.op is aten.pow.Tensor_Scalar and node.args[1] == 2 and node.operands[0].dtype in _WIDE_FLOATS:
            return "{0}.mul({0})".format(self.names[node.operands[0]])
        if node.op is aten.slice.Tensor and node.args[4] == 1:
            source, dim, start, *_ = node.args
            return f"{self.names[source]}.narrow({dim}, {start}, {node.result.shape[dim]})"
        if (
            node.op in _ARITHMETIC
            and type(node.args[1]) in (int, float)
            and node.result.dtype in _WIDE_FLOATS
        ):
            # PyTorch would wrap and convert the number at every call. Narrow types keep it unrounded.
            number = torch.tensor(node.args[1], dtype=node.result.dtype, device="cpu")
            node = node.with_args(other=number) if node.operands[0].dtype == number.dtype else node
        # A user's kernel may take for granted the dense strides that it met in eager.
        suffix = ".contiguous()" if node.is_custom else ""
        args, kwargs = map_leaves(
            self.literal, node.bind(Code(self.names[each] + suffix) for each in node.operands)
        )
        keywords = [f"**{kwargs!r}"] if kwargs else []
        return f"{self.literal(function)}({', '.join([*map(repr, args), *keywords])})"


def _tensors(returned: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor)]


def _checked(returned: Any, node: Node) -> list[Tensor]:
    """A wrong fake function or rule would otherwise make transfers read the wrong memory."""
    tensors = _tensors(returned)
    found, expected = ([(tuple(each.shape), each.dtype) for each in side] for side in (tensors, node.results))
    if found != expected:
        raise ValueError(f"it returned {found}, but its fake function and its rule promise {expected}")
    return tensors
