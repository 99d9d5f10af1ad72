"""Every pass of the compiler, in the order in which they run. These lists are the ones that the code uses.

Two groups of passes run elsewhere, because their input does not exist yet:

- The controller derives a variant of a backward pass's graph from what was called before it (`ir/accumulate.py`).
- A worker folds constants and views of weights, merges skinny GEMMs and cuts out the segments to fuse when it loads
  a program (`runtime/codegen.py`). Those passes need the device's own tensors, with their strides.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor, nn

from shardwise.base.garbage import collecting_rarely
from shardwise.capture.autocast import Autocast
from shardwise.capture.decompose import decompose
from shardwise.capture.experts import recognize_experts
from shardwise.capture.structure import Structure
from shardwise.capture.trace import Function, call_forward, trace_call
from shardwise.exact.invariant import invariant
from shardwise.exact.rewrite import exact
from shardwise.exact.weights import with_quantized
from shardwise.ir.attention import simplify_attention
from shardwise.ir.builder import prune, run_passes
from shardwise.ir.canonicalize import canonicalize
from shardwise.ir.check import check_graph
from shardwise.ir.graph import EXACT, FAST, INVARIANT, Graph
from shardwise.ir.low_rank import apply_adapters_to_rows
from shardwise.ir.sibling_gradients import sum_sibling_gradients
from shardwise.ir.wide_gradients import widen_weight_gradients
from shardwise.lowering.dispatch import route_tokens
from shardwise.lowering.experts import share_routing, zero_foreign_rows
from shardwise.lowering.fetches import fetch_offloaded
from shardwise.lowering.joined_matmuls import join_matmuls
from shardwise.lowering.localize import remove_dead_code
from shardwise.lowering.narrow_gradients import narrow_gradient_transfers
from shardwise.lowering.narrow_matmuls import fuse_dequantizing
from shardwise.lowering.ring import expand_ring_attention
from shardwise.lowering.scaled_matmuls import fuse_digit_scaling
from shardwise.lowering.sparse_rows import scatter_embedding_gradients
from shardwise.lowering.summed_matmuls import fuse_matmul_adds
from shardwise.planner.assign import SearchPasses
from shardwise.planner.attempt import (
    offload_weights,
    order_branches,
    postpone_weight_gradients,
    recompute_activations,
)
from shardwise.planner.chunks import in_chunks
from shardwise.runtime.quantizer import Quantizer

# `GraphWriter` turns the recorded ops into a graph without mutation, whose random ops are hashes.
GRAPH_PASSES = (decompose, canonicalize, simplify_attention, recognize_experts, apply_adapters_to_rows)
# These follow if the graph has gradients.
GRADIENT_PASSES = (prune, widen_weight_gradients, sum_sibling_gradients)
# `apply_numerics` follows. Then the search takes each candidate mesh and parallel config through the rest.
SEARCH_PASSES = SearchPasses(
    # The planner cuts the graph into pipeline stages.
    graph=(postpone_weight_gradients, recompute_activations, offload_weights, order_branches),
    # It cuts the batch into microbatches, and `assign` gives each value a layout, with ZeRO applied.
    assignment=(zero_foreign_rows, expand_ring_attention, in_chunks),
    # `lower` adds the reshards, the sends between stages and the optimizer's step.
    stage=(narrow_gradient_transfers, route_tokens),
    # `overlap_transfers` buckets and moves the transfers, and `localize` writes the ops on one device's shards.
    device=(
        scatter_embedding_gradients,
        fuse_dequantizing,
        share_routing,
        fuse_matmul_adds,
        fuse_digit_scaling,
        remove_dead_code,
        join_matmuls,
        fetch_offloaded,
    ),
    # The simulator orders the microbatches. `check_transfers` proves that the winner's programs cannot deadlock.
)


def simplified(graph: Graph) -> Graph:
    graph = run_passes(GRAPH_PASSES, graph)
    check_graph(graph)
    return graph if graph.gradients is None else run_passes(GRADIENT_PASSES, graph)


@collecting_rarely()
def capture(
    model: nn.Module,
    tensors: Sequence[Tensor],
    arguments: Structure,
    function: Function = call_forward,
    autocast: Autocast | None = None,
    numerics: str = FAST,
    trained: Sequence[str] | None = None,
) -> Graph:
    """The graph of one call that is not run, as `trace_call` describes it."""
    return simplified(
        trace_call(model, tensors, arguments, function, autocast or Autocast(), numerics, trained)
    )


def apply_numerics(
    graph: Graph, numerics: str, digits: int, frozen: Collection[str] | None = None
) -> tuple[Graph, dict[str, Quantizer]]:
    """Exact numerics rewrite the graph in integer arithmetic, and store the `frozen` parameters as digits."""
    graph = replace(graph, numerics=numerics)
    if numerics != EXACT:
        return invariant(graph, digits) if numerics == INVARIANT else graph, {}
    graph = exact(graph, digits)
    return (graph, {}) if frozen is None else with_quantized(graph, frozen)
