"""Compare machines for one job: whether it fits, how fast it is predicted to be, and what that costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from shardwise.base.errors import Error
from shardwise.cluster.presets import GPUS_IN_HOST, machines_in
from shardwise.planner.plan import Plan, format_bytes, format_table
from shardwise.planner.search import TooLittleMemory
from shardwise.serve.forecast import Serving

MOST_SUGGESTED = 512  # GPUs
LEAST_GAIN = 1.1  # of a suggested strategy


@dataclass(frozen=True)
class Row:
    """The bytes are those of the fullest device. `fits` is "yes", "offloaded", "no" or "unknown"."""

    devices: str
    fits: str
    peak_bytes: int
    limit_bytes: int | None
    plan: Plan | None = None
    weight_bytes: int = 0
    optimizer_bytes: int = 0
    cache_bytes: int = 0
    tokens_per_second: float = 0.0
    first_token_seconds: float | None = None
    running_requests: int | None = None
    most_requests: int | None = None
    cost_of_a_million_tokens: float | None = None

    @classmethod
    def of(cls, devices: str, plan: Plan, tokens: int) -> "Row":
        assert plan.forecast
        pairs = zip(plan.in_mesh_order, plan.forecast.cluster.devices, strict=True)
        fullest, device = max(pairs, key=lambda pair: pair[0].peak_bytes)
        sizes = fullest.parameter_bytes, fullest.state_bytes, 0
        fits = "offloaded" if plan.offload else "yes" if device.memory else "unknown"
        return cls(
            devices, fits, fullest.peak_bytes, device.memory, plan, *sizes, tokens / plan.predicted_seconds
        )

    @classmethod
    def of_serving(cls, devices: str, serving: Serving) -> "Row":
        row = cls.of(devices, serving.plan, 0)
        return replace(
            row,
            fits=row.fits if serving.running else "no",
            peak_bytes=row.peak_bytes + serving.cache_bytes,
            cache_bytes=serving.cache_bytes,
            tokens_per_second=serving.tokens_per_second,
            first_token_seconds=serving.first_token_seconds,
            running_requests=serving.running,
            most_requests=serving.most_requests,
        )

    def priced(self, hourly: float | None) -> "Row":
        """`hourly` is the price of one device. Those that the plan leaves out are paid for too."""
        if hourly is None or not (self.plan and self.tokens_per_second):
            return self
        return replace(
            self, cost_of_a_million_tokens=hourly * len(self.plan.devices) / 3.6e-3 / self.tokens_per_second
        )

    def to_dict(self) -> dict[str, Any]:
        figures = asdict(replace(self, plan=None))
        return figures | {"plan": self.plan and self.plan.to_dict()}


@dataclass(frozen=True)
class Job:
    """`predict` takes the devices, and flags to change. `remedies` has the flags that might make the job fit.

    `describe` takes the devices too, and says what the job is where no plan does.
    """

    predict: Callable[..., Row]
    describe: Callable[[str], str]
    remedies: Sequence[dict[str, Any]] = ()

    def on(self, devices: str, **changes: Any) -> Row:
        try:
            return self.predict(devices, **changes)
        except TooLittleMemory as shortage:
            return Row(devices, "no", shortage.device.peak_bytes, shortage.limit)

    def trying(self, devices: str, **changes: Any) -> Row:
        """For a suggestion, which the model or the user's other flags may rule out."""
        try:
            return self.on(devices, **changes)
        except Error:
            return Row(devices, "no", 0, None)


def table(rows: Sequence[Row]) -> str:
    """A column that is empty in all rows is left out."""
    cells = list(map(_cells, rows))
    names = [name for name in cells[0] if any(own[name] for own in cells)]
    return format_table([names, *([own[name] for name in names] for own in cells)], left=3)


def _cells(row: Row) -> dict[str, str]:
    plan, cost = row.plan, row.cost_of_a_million_tokens
    is_partial = plan and plan.mesh.size < len(plan.devices)
    used = f" (uses {plan.mesh.size} of {len(plan.devices)})" if plan and is_partial else ""
    rest = plan and row.peak_bytes - row.weight_bytes - row.optimizer_bytes - row.cache_bytes
    sizes = {
        "weights": row.weight_bytes,
        "optimizer": row.optimizer_bytes,
        "cache": row.cache_bytes,
        "other": rest,
    }
    sizes |= {"peak": row.peak_bytes, "limit": row.limit_bytes}
    sizes |= {"on host": plan and sum(device.offloaded_bytes for device in plan.devices)}
    return {
        "devices": row.devices,
        "fits": row.fits,
        "strategy": f"{plan.strategy}{',recompute=1' * plan.recompute}{used}" if plan else "",
        **{name: format_bytes(size) if size else "" for name, size in sizes.items()},
        "running": f"{row.running_requests:,}" if row.running_requests else "",
        "would fit": "" if row.most_requests is None else f"{row.most_requests:,}",
        "first token": f"{row.first_token_seconds * 1e3:,.0f} ms" if row.first_token_seconds else "",
        "tokens/s": _rounded(row.tokens_per_second, 0) if row.tokens_per_second else "",
        "cost/M tokens": "" if cost is None else _rounded(cost, 2 if cost >= 1 else 3),
    }


def _rounded(number: float, decimals: int) -> str:
    """With more decimals where it would otherwise have fewer than two digits."""
    needed = 1 - math.floor(math.log10(number)) if number else 0
    return f"{number:,.{max(decimals, needed)}f}"


def captions(job: Job, rows: Sequence[Row]) -> list[str]:
    plans = [row.plan for row in rows if row.plan]
    bases = [basis.partition(" from ") for basis in dict.fromkeys(plan.basis for plan in plans)]
    texts = [*dict.fromkeys(plan.job for plan in plans)] or [job.describe(rows[0].devices)]
    texts += [f"{bases[0][0]} from {', '.join(source for *_, source in bases)}"] if bases else []
    unfit = "; where nothing fits, under the smallest plan that was tried" * (len(plans) < len(rows))
    return [*texts, f"memory is that of the fullest device{unfit}"]


def with_replicas(job: Job, row: Row, hourly: float | None) -> str | None:
    """`auto` makes one request's step the shortest. Several replicas of the model may well make more tokens."""
    count = len(row.plan.devices) if row.plan and row.fits == "yes" else 0
    fitting = dict[str, Row]()
    for size in (size for size in range(1, count) if count % size == 0):
        if size > GPUS_IN_HOST and fitting:
            break
        strategy = f"dp={count // size}" + f",tp={size}" * (size > 1)
        other = job.trying(row.devices, strategy=strategy, offload="none").priced(hourly)
        if other.fits == "yes" and (other.running_requests or 0) >= (row.running_requests or 0):
            fitting[strategy] = other
    strategy, best = max(fitting.items(), key=lambda pair: pair[1].tokens_per_second, default=("", row))
    if best is row or best.tokens_per_second < LEAST_GAIN * row.tokens_per_second:
        return None
    cost = f", for {_cells(best)['cost/M tokens']} a million" if hourly else ""
    return (
        f"--devices {row.devices} --strategy {strategy} would make {_cells(best)['tokens/s']} tokens/s{cost}"
    )


def what_would_fit(job: Job, rows: Sequence[Row]) -> Iterator[str]:
    """Each remedy is planned on the machine that came closest, and told only if it fits."""

    def need(row: Row) -> float:
        offloaded = max((device.offloaded_bytes for device in row.plan.devices), default=0) if row.plan else 0
        return (row.peak_bytes + offloaded) / (row.limit_bytes or math.inf)

    def told(flags: str, row: Row) -> str:
        running = f", with {row.running_requests:,} running" if row.running_requests else ""
        return f"{flags} would fit, at a predicted {_cells(row)['tokens/s']} tokens/s{running}"

    closest = min(rows, key=need)
    if machines_in(closest.devices):
        name, _, count = closest.devices.partition(":")
        least = max(int(count) + 1, math.ceil(int(count) * need(closest)))
        for more in (2 ** math.ceil(math.log2(least)) * times for times in (1, 2, 4)):
            if more <= MOST_SUGGESTED and (row := job.trying(f"{name}:{more}", offload="none")).fits == "yes":
                yield told(f"--devices {row.devices}", row)
                break
    fitting = list[dict[str, Any]]()
    for changes in job.remedies:
        is_known = "offload" in changes and closest.fits == "offloaded"
        if is_known or any(known.items() <= changes.items() for known in fitting):
            continue
        row = job.trying(closest.devices, **{"offload": "none"} | changes)
        if row.fits != "no":
            fitting.append(changes)
            flags = " ".join(f"--{flag} {value}" for flag, value in changes.items())
            yield told(f"--devices {closest.devices} {flags}", row)
