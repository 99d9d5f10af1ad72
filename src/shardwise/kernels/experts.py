"""The matmuls of a mixture of experts.

A row is a token with one of its choices, and `ids` has each row's expert. Rows stay in the order of the tokens, so a
batch can be divided anywhere. An operand may have one row for each token, which then serves all its choices. A row
whose expert is beyond the last gives zeros: that expert lies on another device.

`among` is the number of experts on all devices together, and says how much work to expect. `routing` is the result
of `route`, which the ops of one layer share. Triton's kernels read it on the GPU, so that the host never waits.
An `invariant` matmul adds its terms in one order, whatever the count of rows.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shardwise.kernels.invariant.ops import matmul as uncut_matmul
from shardwise.kernels.library import define
from shardwise.kernels.support import runs_triton

MOST_UNSORTED = 32  # up to this many rows, each reads its own expert's matrix


def rows_by_expert(ids: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has rows, with their indices."""
    ids = ids.clamp(0, count)
    groups = ids.argsort(stable=True).split(ids.bincount(minlength=count + 1).tolist())
    return ((expert, rows) for expert, rows in enumerate(groups[:count]) if len(rows))


def _rows_of(operand: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return operand.index_select(0, rows // (len(ids) // len(operand)))


def by_expert(
    rows: Tensor, ids: Tensor, count: int, columns: int, matrix: Callable[[int], Tensor], invariant: bool
) -> Tensor:
    """A matmul for each expert, for which the host reads `ids`."""
    result, multiply = rows.new_zeros(len(ids), columns), uncut_matmul if invariant else torch.mm
    for expert, own in rows_by_expert(ids, count):
        result.index_copy_(0, own, multiply(_rows_of(rows, own, ids), matrix(expert)))
    return result


def _route(ids: Tensor, count: int) -> Tensor:
    """Where the rows of each expert end, and of those elsewhere; then the rows, sorted by expert. It is left unwritten
    where the usual kernels do not read it."""
    routing = _fake_routing(ids, count)
    if len(ids) > MOST_UNSORTED and runs_triton(routing.new_empty(1, dtype=torch.float32)):
        from shardwise.kernels.triton_experts import sort_rows

        with torch.cuda.device(ids.device):
            sort_rows(ids, count, routing)
    return routing


def _fake_routing(ids: Tensor, count: int) -> Tensor:
    return ids.new_empty(count + 1 + len(ids), dtype=torch.int32)


def _matmul(
    rows: Tensor,
    weights: Tensor,
    ids: Tensor,
    among: int,
    routing: Tensor | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    if not runs_triton(rows, weights):
        return by_expert(rows, ids, len(weights), weights.shape[2], weights.__getitem__, invariant)
    from shardwise.kernels.triton_experts import routed_matmul
    from shardwise.kernels.triton_weights import Matrix

    # In one of an adapter's factors, the experts are the innermost dimension.
    weights = weights if 1 in weights.stride()[1:] else weights.contiguous()
    with torch.cuda.device(rows.device):
        return routed_matmul(rows, Matrix(weights.mT), ids, among, routing, invariant)


def _outer(
    left: Tensor, right: Tensor, ids: Tensor, count: int, among: int, routing: Tensor | None = None
) -> Tensor:
    """For each expert, the sum of the outer products of its rows: the gradient of its matrix."""
    if runs_triton(left, right):
        from shardwise.kernels.triton_experts import routed_outer

        with torch.cuda.device(left.device):
            return routed_outer(left, right, ids, count, routing)
    result = _fake_outer(left, right, ids, count).zero_()
    for expert, own in rows_by_expert(ids, count):
        torch.mm(_rows_of(left, own, ids).T, _rows_of(right, own, ids), out=result[expert])
    return result


def _fake_outer(left: Tensor, right: Tensor, ids: Tensor, count: int, *_: object) -> Tensor:
    return left.new_empty(count, left.shape[1], right.shape[1])


def _plain_choice(scores: Tensor, count: int, shares: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    best, ids = scores.topk(count)
    return best.softmax(-1, torch.float32).to(shares) if shares else best, ids


def _choose(scores: Tensor, count: int, shares: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """`topk` of a router's scores, for which PyTorch takes two slow launches. With the type of `shares`, it gives the
    softmax of the best scores in their place."""
    if not runs_triton(scores):
        return _plain_choice(scores, count, shares)
    from shardwise.kernels.triton_experts import top_scores

    with torch.cuda.device(scores.device):
        return top_scores(scores, count, shares)


def _own_rows(rows: Tensor, ids: Tensor, experts: Tensor) -> Tensor:
    """Zeros in the rows whose experts are not among these."""
    is_own = (ids[:, None] == experts).any(1)
    return torch.where(is_own.view(-1, *[1] * (rows.ndim - 1)), rows, rows.new_zeros(()))


own_rows = define(
    "own_rows(Tensor rows, Tensor ids, Tensor experts) -> Tensor", _own_rows, _own_rows, _own_rows
)
route = define("route(Tensor ids, int count) -> Tensor", _route, _fake_routing)
choose = define(
    "choose(Tensor scores, int count, ScalarType? shares=None) -> (Tensor, Tensor)", _choose, _plain_choice
)
expert_matmul = define(
    "expert_matmul(Tensor rows, Tensor weights, Tensor ids, int among, Tensor? routing=None, *,"
    " bool invariant=False) -> Tensor",
    _matmul,
    lambda rows, weights, ids, *_, **__: rows.new_empty(ids.shape[0], weights.shape[2]),
)
expert_outer = define(
    "expert_outer(Tensor left, Tensor right, Tensor ids, int count, int among, Tensor? routing=None) -> Tensor",
    _outer,
    _fake_outer,
)
