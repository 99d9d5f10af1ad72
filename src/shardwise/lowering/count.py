"""Count the memory that a program takes, and the bytes that it sends."""

from collections.abc import Iterable
from itertools import pairwise

import torch

from shardwise.cluster.cluster import Cluster
from shardwise.ir.graph import IN_FIXED_ORDER, Value, aten
from shardwise.ir.sizes import typical
from shardwise.ir.work import traffic
from shardwise.kernels import cpu_matmul
from shardwise.kernels.wide_matmul import add_matmul
from shardwise.lowering.fusing import unwritten_in
from shardwise.lowering.program import (
    COMPUTE,
    START,
    Computation,
    Move,
    Program,
    Transfer,
    Wait,
    reads,
    roots_of,
    writes,
)

# NCCL's buffers are by channel: one set for its rings and trees, and one for each peer of an uneven exchange. The
# figures are from its maintainers' reports (NVIDIA/nccl#864 and #1685): NVLink has up to 32 channels, and PCIe 4.
COMMUNICATOR_BYTES, CHANNEL_BYTES = 2**26, 15 * 2**20
BANDWIDTH_OF_CHANNEL, MOST_CHANNELS = 8e9, 32
SHARED_CHANNELS = 4  # of the communicator that all devices make when they start


def communicator_bytes(program: Program, cluster: Cluster) -> int:
    """About what NCCL takes of the device's memory for the program's own groups, beside the tensors."""
    if not cluster.is_several_gpus:
        return 0
    peers: dict[tuple[int, ...], int] = {}
    for computation in (computation for part in program.parts for computation in part.computations):
        for transfer in computation.transfers.values():
            is_summed_here = transfer.sums and computation.numerics in IN_FIXED_ORDER
            is_direct = not transfer.is_send and (is_summed_here or not transfer.is_regular)
            peers[transfer.group] = max(peers.get(transfer.group, 0), (len(transfer.group) - 1) * is_direct)
    routed = (own for part in program.computations for own in part.transfers.values() if own.routing)
    # A routed transfer may have a buffer in peer memory.
    total = 2 * max((max(own.source.nbytes, own.result.nbytes) for own in routed), default=0)
    for group in peers.keys() - program.far_pairs:
        channels = int(
            min(MOST_CHANNELS, max(SHARED_CHANNELS, cluster.link(group).bandwidth / BANDWIDTH_OF_CHANNEL))
        )
        # Among many peers, each gets fewer channels.
        total += COMMUNICATOR_BYTES + channels * CHANNEL_BYTES * (1 + min(peers[group], 8))
    return total


def peak_bytes(program: Program, torch_device: torch.device, is_fused: bool, is_slice: bool) -> int:
    """The most bytes of tensors that are alive at once, with the copies that kernels make."""
    computations = program.computations
    state_inputs = {name: value for part in computations for name, value in part.on_device.items()}
    constants = (value for computation in computations for value in computation.constants)
    arguments = (argument.value for argument in program.arguments)
    alive = peak = sum(value.nbytes for value in (*arguments, *state_inputs.values(), *constants))
    changes = [_changes(computation, torch_device, is_fused, is_slice) for computation in computations]
    for event in program.order:
        if event.kind == COMPUTE:
            rise, net = changes[program.microbatches[event.microbatch].computation][event.number]
            peak, alive = max(peak, alive + rise), alive + net
        elif (transfer := program.transfer(event)).is_send:  # the transport holds it until the wait
            alive += transfer.source.nbytes * (1 if event.kind == START else -1)
    return max(peak, peak_bytes(program.ending, torch_device, is_fused, is_slice) if program.ending else 0)


def _changes(
    computation: Computation, torch_device: torch.device, is_fused: bool, is_slice: bool
) -> list[tuple[int, int]]:
    """For each block, the most bytes that it adds to those alive, and what it has added at its end."""
    roots, last_use = roots_of(computation.instructions), dict[Value, int]()
    outputs = [output.value for output in computation.outputs]
    unwritten = unwritten_in(computation, torch_device) if is_fused else set()
    for index, instruction in enumerate(computation.instructions):
        last_use.update(
            {roots.get(value, value): index for value in (*reads(instruction), *writes(instruction))}
        )
    for instruction in reversed(computation.instructions if unwritten else ()):
        # An op that is fused into its readers needs its operands for as long as they run.
        if ends_at := [
            last_use[made] for made in writes(instruction) if made in unwritten and made not in roots
        ]:
            for value in (roots.get(read, read) for read in reads(instruction)):
                last_use[value] = max(last_use[value], *ends_at)
    waits = [(index, step) for index, step in enumerate(computation.instructions) if isinstance(step, Wait)]
    for (_, wait), (following, _) in pairwise(waits if is_slice else ()):
        # The slices of a GPU read a transfer's source in place, so it stays alive until the next wait.
        for value in (roots.get(read, read) for read in reads(wait)):
            last_use[value] = max(last_use[value], following)
    arguments = (argument.value for argument in computation.arguments)
    for value in (*arguments, *outputs, *computation.state_inputs.values(), *computation.constants):
        last_use.pop(roots.get(value, value), None)
    for value in unwritten:
        last_use.pop(value, None)
    freed = [0] * len(computation.instructions)
    for value, index in last_use.items():
        freed[index] += value.nbytes
    changes, released, scratch = [], iter(freed), _scratch_bytes(computation, torch_device, is_fused)
    for block in computation.blocks:
        rise = net = 0
        for instruction in block:
            net += sum(
                value.nbytes for value in writes(instruction) if value not in roots and value not in unwritten
            )
            rise, net = max(rise, net + scratch.get(id(instruction), 0)), net - next(released)
        changes.append((rise, net))
    return changes


def _scratch_bytes(computation: Computation, torch_device: torch.device, is_fused: bool) -> dict[int, int]:
    """The bytes of the temporary copies that a kernel makes, by the id of its node.

    oneDNN and cuDNN copy a convolution's tensors, unless Inductor has laid them out.
    oneDNN also copies a matmul's left operand if that is transposed.
    """
    transposed, scratch = set[Value](), {}
    for node in computation.nodes:
        if node.op is aten.permute.default:
            transposed.add(node.result)
        elif node.op in (aten.convolution.default, aten.convolution_backward.default):
            scratch[id(node)] = sum(traffic(node)) * (torch_device.type == "cpu" or not is_fused)
        elif node.op in (aten.mm.default, add_matmul) and torch_device.type == "cpu":
            left, right = node.operands[-2:]
            if cpu_matmul.suits(left.dtype, *map(typical, (left.shape[0], *right.shape))):
                copied = [left] * (left in transposed) + [node.result] * (node.op is add_matmul)
                scratch[id(node)] = sum(min(value.nbytes, cpu_matmul.BLOCK_BYTES) for value in copied)
    return scratch


def written_bytes(program: Program) -> int:
    """What a CPU worker uses of its buffer in shared memory, which is as large as the fullest stage's."""
    ends = (
        event.offset + transfer.source.nbytes
        for part in program.parts
        for event, transfer in part.starts
        if transfer.sends
    )
    return max(ends, default=0)


def delivered_bytes(computation: Computation) -> int:
    return sum(
        piece.numel * output.value.dtype.itemsize for output in computation.outputs for piece in output.pieces
    )


def moved_bytes(transfer: Transfer, moves: Iterable[Move], device: int, has_all_reduce: bool) -> int:
    """The bytes of `moves` that cross a link."""
    if has_all_reduce and transfer.kind == "all_reduce":
        return 2 * transfer.source.nbytes * (len(transfer.group) - 1) // len(transfer.group)
    size = sum([move.numel for move in moves if move.peer != device]) * transfer.source.dtype.itemsize
    return int(size * transfer.routing.share) if transfer.routing else size


def crossing_bytes(transfer: Transfer, moves: Iterable[Move], device: int, cluster: Cluster) -> int:
    """The bytes of `moves` whose peers are on other hosts."""
    host = cluster.devices[device].host
    return moved_bytes(
        transfer, (move for move in moves if cluster.devices[move.peer].host != host), device, False
    )
