"""How far beyond its typical sizes a plan serves. A larger call is planned again, which may cut it up further."""

from collections import Counter
from collections.abc import Callable

from shardwise.compiler.executable import Executable
from shardwise.ir.sizes import Size, Sizes, resolved, typical


def limits_of(executable: Executable, untypical: float) -> dict[str, Callable[[Sizes], bool]]:
    """Guards that the memory suffices, and that the call is not `untypical` times as large as the planned one."""
    graph, headroom = executable.graph, executable.headroom
    made = [result for node in graph.nodes if not node.is_view for result in node.results]
    counts = Counter(value.numel * value.dtype.itemsize for value in (*graph.inputs, *made))
    varying = {size: count for size, count in counts.items() if type(size) is Size}
    constant = sum(size * count for size, count in counts.items() if type(size) is not Size)

    def total(sizes: Sizes | None) -> int:
        return sum(resolved(size, sizes) * count for size, count in varying.items())

    usual_total, usual_largest = total(None), max([1, *map(typical, varying)])

    def fits(sizes: Sizes) -> bool:
        """The peak is taken to grow as the sum of all values does, or as the largest one if that is more."""
        largest = max((resolved(size, sizes) for size in varying), default=0)
        return max(total(sizes) / max(1, usual_total), largest / usual_largest) <= max(1, headroom)

    return {
        f"the call needs at most {headroom:.3g} times the planned working memory": fits,
        f"the call is at most {untypical} times as large as the planned one": lambda sizes: (
            constant + total(sizes) <= untypical * (constant + usual_total)
        ),
    }
