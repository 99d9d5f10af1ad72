"""Lower and simulate the candidates with the best estimates, and take the fastest that fits in memory."""

import math
from dataclasses import replace

from shardwise.base.errors import Error
from shardwise.planner.assign import Problem
from shardwise.planner.attempt import attempt, fullness
from shardwise.planner.candidates import Candidate, Freedom, candidates
from shardwise.planner.device_assignment import device_orders
from shardwise.planner.evaluation import Evaluation
from shardwise.planner.plan import DevicePlan, Rival, format_bytes
from shardwise.planner.stages import Stager
from shardwise.planner.strategy import format_strategy
from shardwise.planner.summary import Summary
from shardwise.planner.zero import data_devices
from shardwise.sharding.layout import Mesh

# The search's allowance: it simulates about this many nodes in all, and at most this many plans that fit.
NODES, MOST_PLANS = 8000, 6
MOST_ON_ONE_MESH = 2
DOUBT = 1.15  # an estimate may be too long by this factor
SURPRISE = 1.3  # a candidate that promises to be this much faster than the best is tried beyond the allowance
# So is one that seemed not to fit at first, if its estimate is below this fraction of the best's.
OVERLOOKED = 0.95
HOPE = 0.7  # where a failed try costs little, estimates of working memory are at first scaled by this factor
MOST_FAILURES, LAST_RESORTS = 6, 3
MOST_RIVALS = 12


class TooLittleMemory(Error):
    """No plan fits. `device` is the fullest one of the smallest plan, and it has `limit` bytes."""

    device: DevicePlan
    limit: int


def search(problem: Problem, freedom: Freedom) -> Evaluation:
    """Search each order of the devices, always going on with the most promising. The plan says which order won."""
    searches = _searches(problem, freedom)

    def weighed(seconds: float, order: _OrderSearch) -> float:
        """Favour the present order, since any other means starting the devices again."""
        return seconds * (OVERLOOKED if order is searches[0] else 1)

    while True:
        leader = min(searches, key=lambda order: weighed(order.score, order))
        offers = [
            (weighed(candidate.rank, order), candidate, order)
            for order in searches
            if (candidate := order.promising())
            and (order is leader or weighed(candidate.rank, order) < weighed(leader.score, leader))
        ]
        if not offers:
            break
        _, candidate, order = min(offers, key=lambda offer: offer[0])
        order.evaluate(candidate)
    for order in searches:
        for candidate in order.smallest():
            if leader.best is None:
                order.evaluate(candidate)
                leader = order if order.best else leader
    if leader.best is None:
        raise leader.refusal()
    evaluation = leader.best[1]
    return replace(evaluation, plan=replace(evaluation.plan, rivals=leader.rivals()))


def _searches(problem: Problem, freedom: Freedom) -> list["_OrderSearch"]:
    is_free = freedom.mesh is None and not freedom.strategy.choices
    searches, refusals = list[_OrderSearch](), list[Error]()
    for cluster in device_orders(problem.cluster) if is_free else [problem.cluster]:
        try:
            searches.append(_OrderSearch(replace(problem, cluster=cluster), freedom))
        except Error as error:  # the pins may suit another order
            refusals.append(error)
    if not searches:
        raise refusals[0]
    return searches


class _OrderSearch:
    """The search on one order of the devices. Each simulated plan corrects the others' estimates of working memory."""

    def __init__(self, problem: Problem, freedom: Freedom) -> None:
        self.problem, self.freedom = problem, freedom
        self.summary, self.stager = Summary(problem), Stager(problem)
        self.allowance = max(1, min(MOST_PLANS, NODES // max(1, len(problem.graph.nodes))))
        self.hope = HOPE if self.allowance > 2 else 1.0
        self.divides_batch, self.open = True, candidates(self.summary, freedom, True)
        self.tried: dict[Candidate, Rival] = {}
        self.corrections: dict[Mesh | None, float] = {None: self.hope}
        self.best: tuple[Candidate, Evaluation] | None = None
        self.shortage: tuple[DevicePlan, int] | None = None

    @property
    def score(self) -> float:
        return self.best[1].seconds * self.best[0].handicap if self.best else math.inf

    def might_fit(self, candidate: Candidate) -> bool:
        return candidate.estimate.fullness(self.corrections.get(candidate.mesh, self.corrections[None])) <= 1

    def promising(self) -> Candidate | None:
        fitting = [candidate for candidate, rival in self.tried.items() if rival.fits]
        failures = len(self.tried) - len(fitting)
        if failures >= MOST_FAILURES + 2 * self.allowance or len(fitting) > self.allowance:
            return None
        bound = math.inf
        if self.best:
            ratios = (rival.seconds / candidate.estimate.seconds for candidate, rival in self.tried.items())
            scale = min(1.0, *ratios)
            is_spent = len(fitting) == self.allowance or failures > self.allowance
            slack = 1 / SURPRISE if is_spent else DOUBT / scale
            bound = max(self.score * slack, OVERLOOKED * self.best[0].rank)
        hopeful = filter(self.might_fit, (candidate for candidate in self.open if candidate.rank < bound))
        standing = (*filter(self.might_fit, self.open), *fitting)
        plain = {candidate.mesh for candidate in standing if not candidate.is_resort}
        for candidate in hopeful:
            peers = [other for other in fitting if other.mesh == candidate.mesh]
            most = 1 if candidate.is_resort or candidate.mesh.depth == 1 else MOST_ON_ONE_MESH
            if len(peers) < most and not (candidate.is_resort and candidate.mesh in plain):
                return candidate
        return None

    def evaluate(self, candidate: Candidate) -> None:
        mesh, config, estimate = candidate[:3]
        evaluation = attempt(self.stager, mesh, config)
        self.open = [other for other in self.open if other[:2] != candidate[:2]]
        if self.divides_batch and self.was_kept_whole(candidate, evaluation):
            self.divides_batch, done = False, {other[:2] for other in (*self.tried, candidate)}
            whole = candidates(self.summary, self.freedom, False)
            self.open = [other for other in whole if other[:2] not in done]
        elif estimate.limit < math.inf and estimate.working:
            peak = estimate.limit * max(fullness(evaluation, self.problem.cluster))
            correction = max(0.1, (peak - estimate.held) / estimate.working)
            self.corrections[mesh] = correction * (self.hope**0.25 if evaluation.excess > 0 else self.hope)
            self.corrections[None] = min(correction, 2.0) * self.hope
        plan, fits = evaluation.plan, evaluation.excess <= 0
        peak = max(device.peak_bytes for device in plan.devices)
        title = _title(candidate, plan.strategy)
        self.tried[candidate] = Rival(title, mesh.size, evaluation.seconds, peak, fits, True)
        if not fits:
            pairs = zip(plan.in_mesh_order, evaluation.limits(self.problem.cluster), strict=True)
            worst = max(((device, limit) for device, limit in pairs if limit), key=_excess)
            self.shortage = min(self.shortage or worst, worst, key=_excess)
        elif evaluation.seconds * candidate.handicap < self.score:
            self.best = candidate, evaluation

    def was_kept_whole(self, candidate: Candidate, evaluation: Evaluation) -> bool:
        """Whether the graph refused to be cut into micro-batches, as when the loss needs all rows together."""
        mesh, config = candidate[:2]
        could = self.summary.rows > data_devices(mesh) and config.microbatches > 1
        return could and evaluation.microbatches is None and self.problem.copies.groups == 1

    def smallest(self) -> list[Candidate]:
        """For each of a few meshes, the candidate that takes the least memory, if it is still untried."""
        by_mesh: dict[Mesh, Candidate] = {}
        for candidate in sorted((*self.tried, *self.open) if self.best is None else (), key=_memory_rank):
            by_mesh.setdefault(candidate.mesh, candidate)
        count = min(LAST_RESORTS, self.allowance)
        return [candidate for candidate in list(by_mesh.values())[:count] if candidate not in self.tried]

    def refusal(self) -> Error:
        assert self.shortage is not None
        (device, has), excess = self.shortage, _excess(self.shortage)
        remedy = "use 'tp' or a smaller batch"
        if self.summary.trains:
            remedy = "use shorter rows or fewer trained weights"
        error = TooLittleMemory(
            f"of those tried, the smallest plan needs {format_bytes(device.peak_bytes)} of memory on {device.name}, "
            f"which has {format_bytes(has)} ({format_bytes(excess)} too little); "
            f"add devices, raise `memory`, or {remedy}"
        )
        error.device, error.limit = device, has
        return error

    def rivals(self) -> tuple[Rival, ...]:
        """The simulated plans that lost; then each other mesh's best estimate, on the winner's scale."""
        assert self.best is not None
        winner, evaluation = self.best
        by_title = {rival.strategy: rival for other, rival in self.tried.items() if other is not winner}
        seen = {_degrees(candidate.mesh) for candidate in self.tried}
        scale = evaluation.seconds / winner.estimate.seconds
        for candidate in sorted(self.open, key=lambda candidate: not self.might_fit(candidate)):
            mesh, config, estimate = candidate[:3]
            if len(by_title) < MOST_RIVALS and (degrees := _degrees(mesh)) not in seen:
                seen.add(degrees)
                title = _title(candidate, format_strategy(degrees, config.zero, config.microbatches))
                seconds, peak = estimate.seconds * scale, int(estimate.held + estimate.working)
                rival = Rival(title, mesh.size, seconds, peak, self.might_fit(candidate), False)
                by_title.setdefault(title, rival)
        return tuple(sorted(by_title.values(), key=lambda rival: rival.seconds))


def _excess(shortage: tuple[DevicePlan, int]) -> int:
    return shortage[0].peak_bytes - shortage[1]


def _memory_rank(candidate: Candidate) -> tuple[float, ...]:
    config = candidate.parallel_config
    return candidate.estimate.fullness(1), -config.zero, -config.microbatches, -config.recompute


def _degrees(mesh: Mesh) -> tuple[tuple[str, int], ...]:
    degrees = {"dp": 1, "pp": mesh.depth, "branch": mesh.stages.branches, "cp": 1, "ep": 1, "tp": 1}
    for axis in mesh.inner.axes:
        degrees["tp" if axis.role == "auto" else axis.role] *= axis.size
    return tuple(degrees.items())


def _title(candidate: Candidate, strategy: str) -> str:
    config = candidate.parallel_config
    return strategy + ",recompute=1" * config.recompute + ",schedule=1f1b" * (config.schedule == "1f1b")
