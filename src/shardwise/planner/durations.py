"""Time the pipeline actions of a lowered stage: its blocks of ops, and its waits for transfers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.cluster.cluster import Cluster, Device
from shardwise.cluster.speed import HOST_TO_GPU, Link
from shardwise.ir.graph import Node, Value
from shardwise.ir.work import FLOPS
from shardwise.kernels.fetch import arrived, fetch
from shardwise.lowering.count import delivered_bytes
from shardwise.lowering.fusing import is_fusible, unwritten_in
from shardwise.lowering.native_ops import is_native
from shardwise.lowering.order import PipelineAction, actions_of
from shardwise.lowering.program import Computation, Instruction, Optimize, Start, Store, reads, roots_of
from shardwise.planner.cost_model import CostModel
from shardwise.planner.device_traits import traits_of
from shardwise.planner.plan import NO_OFFLOAD, Offload
from shardwise.planner.work import total_bytes, work_of

# The caller's Python for one call, and for each tensor of the model that it checks for changes.
CALL_SECONDS, SECONDS_PER_STATE_INPUT = 4e-4, 3e-6
# On a GPU the host also launches a recording, and copies each device's arguments and results one by one.
SECONDS_PER_GPU_DEVICE = 1e-4
PYTHON, USUAL_PYTHON_RATE = "python.float32", 5e6  # the curve that scales those three, and where they hold
SEGMENT_LAUNCHES = 8.0  # one call of the native kernels takes as long as this many launches
COMPUTING, WAITING, OPTIMIZING = "compute", "transfer", "optimizer"


@dataclass(frozen=True)
class Conditions:
    """What the time of a program depends on, beside the program."""

    cluster: Cluster
    optimizer_state: Mapping[str, float] = field(default_factory=dict)
    is_fused: bool = False
    offload: Offload = NO_OFFLOAD


class TimedAction(NamedTuple):
    """A pipeline action with its duration, which `parts` divides into (seconds, kind of activity).

    `touches` names the changing state inputs that it uses. It `can_wait` if no other stage depends on it.
    """

    action: PipelineAction
    seconds: float
    parts: Sequence[tuple[float, str]]
    send_seconds: float
    touches: frozenset[str]
    can_wait: bool


def staged_bytes(step: Optimize, offloaded: Collection[str], conditions: Conditions) -> list[int]:
    """For each weight, the bytes that its step brings from host memory, and sends back at the same time."""
    state, has_state = conditions.optimizer_state, conditions.offload.has_state
    pairs = zip(step.names, step.weights, strict=True)
    return [
        int(weight.nbytes * (state[name] * has_state(name) + (name in offloaded))) for name, weight in pairs
    ]


def call_seconds(cluster: Cluster, state_inputs: int) -> float:
    """The host's overhead for one call. Each whole GPU has its own process, so those launch at the same time."""
    replaying = sum(traits_of(device).replays_graphs for device in cluster.devices)
    launches = 1 if cluster.is_whole_gpus else replaying
    curve = cluster.devices[0].speed.named.get(PYTHON)
    slowness = USUAL_PYTHON_RATE / curve[0][1] if curve else 1
    seconds = CALL_SECONDS + SECONDS_PER_STATE_INPUT * state_inputs + SECONDS_PER_GPU_DEVICE * launches
    return slowness * seconds


def timed_actions(
    devices: Sequence[Computation], changing: Collection[str], conditions: Conditions
) -> list[TimedAction]:
    """Each block and each transfer takes as long as on the slowest of the stage's devices."""
    computation, blocks, cluster = devices[0], devices[0].blocks, conditions.cluster
    works = list(map(max, zip(*(_block_seconds(shard, conditions) for shard in devices), strict=True)))
    travel = {
        number: max(
            (CostModel.transfer_time(shard.transfers[number], shard.device, cluster) for shard in devices),
            key=lambda time: sum(time[1:]),
        )
        for number in computation.transfers
    }
    names = {value: name for name, value in computation.state_inputs.items() if name in changing}
    roots = roots_of(computation.instructions if names else ())
    actions, timed = actions_of(computation), []
    last_send = max((index for index, action in enumerate(actions) if action.send), default=-1)
    for index, action in enumerate(actions):
        parts = [(travel[action.receive.number].ending, WAITING)] if action.receive else []
        clock, link_is_free, ends = 0.0, dict[Link, float](), dict[int, float]()
        for block in action.blocks:
            if block != action.blocks[0]:
                stop = computation.stops[block - 1]
                link, background, starting, ending = travel[number := stop.transfer.number]
                if isinstance(stop, Start):
                    link_is_free[link] = ends[number] = max(clock, link_is_free.get(link, 0)) + background
                waited = starting if isinstance(stop, Start) else ending + max(0, ends.get(number, 0) - clock)
                parts.append((waited, WAITING))
                clock += waited
            optimizes = any(isinstance(step, Optimize) for step in blocks[block])
            parts.append((works[block], OPTIMIZING if optimizes else COMPUTING))
            clock += works[block]
        parts += [(travel[action.send.number].starting, WAITING)] if action.send else []
        steps = (step for block in action.blocks for step in blocks[block])
        read = (roots.get(value, value) for step in steps for value in reads(step))
        touches = frozenset(names[value] for value in read if value in names) if names else frozenset[str]()
        on_link = travel[action.send.number].background if action.send else 0
        total = sum(seconds for seconds, _ in parts)
        timed.append(TimedAction(action, total, parts, on_link, touches, index > last_send))
    return timed


def _block_seconds(computation: Computation, conditions: Conditions) -> list[float]:
    cluster = conditions.cluster
    device = cluster.devices[computation.device]
    clock = _Clock(computation, device, conditions)
    seconds = [sum(map(clock.seconds, block)) for block in computation.blocks]
    given = sum(argument.value.nbytes for argument in computation.arguments) * (not clock.optimizes)
    delivered = delivered_bytes(computation)
    if delivered and len(cluster.hosts) > 1:  # every rank gets the results
        seconds[-1] += cluster.outward(computation.device).seconds(delivered * (len(cluster.hosts) - 1))
    if cluster.is_several_gpus:
        seconds[0] += given / HOST_TO_GPU.bandwidth
        seconds[-1] += delivered / HOST_TO_GPU.bandwidth
    elif delivered:
        # Workers and accelerators deliver into memory that is used again.
        is_fresh = not clock.traits.is_accelerator and len(cluster.devices) == 1
        seconds[-1] += clock.costs.streaming_seconds(2 * delivered) + clock.fresh(delivered) * is_fresh
    return seconds


class _Clock:
    def __init__(self, computation: Computation, device: Device, conditions: Conditions) -> None:
        self.speed, self.torch_device, self.conditions = device.speed, device.torch_device, conditions
        self.costs, self.traits = CostModel(device.speed), traits_of(device)
        self.optimizes = any(isinstance(step, Optimize) for step in computation.instructions[:1])
        self.is_fused = conditions.is_fused and not self.optimizes
        self.unwritten = unwritten_in(computation, self.torch_device) if self.is_fused else set()
        self.roots, self.read = roots_of(computation.instructions), set[Value]()
        self.pinned, self.now, self.link_is_free = conditions.cluster.pinned, 0.0, 0.0
        self.arrivals, self.offloaded = dict[Value, float](), computation.offloaded
        self.moved = self.computing = 0.0  # bytes and seconds, of the kernel that is being fused
        self.is_native, self.is_in_segment = device.is_native and not conditions.optimizer_state, False
        self.keeps_memory = bool(conditions.optimizer_state) and len(conditions.cluster.devices) > 1

    def fresh(self, size: int) -> float:
        """The time of the page faults in a new tensor. Training workers tell glibc to keep freed memory."""
        return 0 if self.keeps_memory else self.costs.page_fault_seconds(size)

    def seconds(self, step: Instruction) -> float:
        """Fetches queue on the link from the host, and cost only what their readers wait."""
        if isinstance(step, Node) and step.op is fetch:
            self.link_is_free = max(self.now, self.link_is_free) + self.pinned.seconds(step.result.nbytes)
            self.arrivals[step.result] = self.link_is_free
            return 0.0
        is_arrival = isinstance(step, Node) and step.op is arrived
        seconds = max(0, self.arrivals[reads(step)[0]] - self.now) if is_arrival else self.own_seconds(step)
        self.now += seconds
        return seconds

    def own_seconds(self, step: Instruction) -> float:
        if self.is_native and isinstance(step, Node) and is_native(step):
            launches = 0 if self.is_in_segment or step.is_view else SEGMENT_LAUNCHES
            self.is_in_segment |= not step.is_view
            return launches * self.speed.overhead + self.costs.native_seconds(step)
        self.is_in_segment = False
        if isinstance(step, Optimize):
            pairs = zip(step.names, step.weights, strict=True)
            state = sum(self.conditions.optimizer_state[name] * weight.nbytes for name, weight in pairs)
            staged = sum(staged_bytes(step, self.offloaded, self.conditions))
            return (
                self.costs.optimizer_seconds(total_bytes(step.weights), state)
                + staged / self.pinned.bandwidth
            )
        if isinstance(step, Store):
            return self.costs.streaming_seconds(2 * step.value.nbytes)
        if not isinstance(step, Node):
            return 0.0
        if step.is_view:
            return 0.0 if self.traits.replays_graphs or self.is_fused else self.speed.overhead
        if self.is_fused and step.op not in FLOPS and is_fusible(step, self.torch_device):
            return self.fused_seconds(step)
        self.read.clear()
        price = self.costs.cold_seconds if self.traits.has_cold_caches else self.costs.node_seconds
        allocated = (value.nbytes for value in step.results if value not in self.roots)
        return price(step) + sum(map(self.fresh, allocated))

    def fused_seconds(self, node: Node) -> float:
        """A kernel reads each operand once, and ends where a result is written. Its bytes or its functions bound it."""
        read = {self.roots.get(value, value) for value in node.operands} - self.unwritten - self.read
        largest = max((operand.nbytes for operand in node.operands), default=0)
        self.moved += sum(min(value.nbytes, largest) for value in read)
        written = [value for value in node.results if value not in self.unwritten]
        self.read |= {*read, *written}
        if (work := work_of(node)).kernel != "stream":
            self.computing += self.costs.work_seconds(work) - self.speed.overhead
        if not written:
            return 0.0
        size, computing = self.moved + total_bytes(written), self.computing
        self.moved = self.computing = 0.0
        return max(self.costs.streaming_seconds(size), self.speed.overhead + computing)
