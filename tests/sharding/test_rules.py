"""Each rule against the unsplit op.

The examples come from PyTorch's own table of ops and from the test models, so a new line in the rule table
is tested without a new test.
"""

import contextlib
import itertools
import random
import warnings
from collections import defaultdict

import pytest
import torch

import shardwise as sw
from assignments import captured, mesh_of, random_cut, run, step_graph, unsplit
from models import BUILDERS, build, inputs_for
from paged import CASES, paged_step
from shardwise.capture.modules import named_tensors
from shardwise.capture.structure import flatten
from shardwise.compiler.compile import capture
from shardwise.exact.invariant import invariant
from shardwise.exact.rewrite import exact
from shardwise.ir.builder import Builder
from shardwise.ir.evaluate import evaluate
from shardwise.ir.graph import Graph, Node, Value, aten
from shardwise.kernels.experts import own_rows
from shardwise.kernels.invariant.ops import invariant_paged_attention
from shardwise.kernels.packing import record_starts
from shardwise.kernels.paged import paged_attention, read_slots, write_slots
from shardwise.kernels.quantized import dequantize, pack, to_codes, unpack
from shardwise.lowering.local_ops import on_shards
from shardwise.sharding.assignment import Assignment
from shardwise.sharding.layout import PARTIAL, REPLICATED
from shardwise.sharding.rule import Cut
from shardwise.sharding.shards import shard_of
from shardwise.sharding.table import RULES, rule_for
from steps import batch_for, loss_for, trainable

pytest.importorskip("expecttest")
pytestmark = pytest.mark.xdist_group("rules")
SAMPLES_OF_AN_OP, NODES_OF_A_RULE = 12, 14


def example_graphs():
    from torch.testing._internal.common_methods_invocations import op_db

    for name in BUILDERS:
        model = build(name)
        tensors, structure = flatten(((), inputs_for(name)), "")
        yield capture(model, tensors, structure), tensors, named_tensors(model)
        yield step_graph(trainable(name), batch_for(name), loss_for(name))
    dropping = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Dropout())
    yield step_graph(dropping, torch.randn(4, 5), lambda model, x: model(x).sum(), torch.bfloat16)
    yield step_graph(torch.nn.Linear(6, 6), torch.randn(2, 4, 6, 6), rare_gradients)
    for graph, *contents in (
        step_graph(trainable("mixtral"), batch_for("mixtral")),
        step_graph(torch.nn.Conv2d(4, 6, 3), torch.rand(3, 4, 5, 5), rare_exact_ops),
    ):
        yield exact(graph, 3), *contents
    for name in ("llama", "gpt2"):
        graph, *contents = step_graph(trainable(name), batch_for(name), loss_for(name))
        yield invariant(graph, 3), *contents
    stems = {op.overloadpacket.__name__.replace("_", "") for op in RULES}
    for info in op_db:
        name = info.name.split(".")[-1].replace("_", "")
        if torch.float32 in info.supported_dtypes("cpu") and any(name[:4] in stem for stem in stems):
            samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32), 200))
            for sample in random.Random(0).sample(samples, min(len(samples), SAMPLES_OF_AN_OP)):
                with contextlib.suppress(sw.Error):
                    yield *captured(info.op, sample.input, *sample.args, **sample.kwargs), {}
    yield *captured(rare_ops, torch.randn(2, 3, 4, 5)), {}
    yield *captured(narrow_ops, torch.randn(2, 6, 32), torch.randint(4, (2, 3, 32), dtype=torch.int32)), {}
    yield *captured(own_rows, torch.randn(6, 4), torch.tensor([3, 0, 5, 1, 3, 2]), torch.arange(4)), {}
    for case in CASES[:3]:
        query, cache, *places = (torch.stack([item, item]) for item in paged_step(*case, 40)[:5])
        yield *captured(paged_ops, query, torch.randn_like(cache), *places, *paged_step(*case)[5:]), {}


def paged_ops(query, cache, *others):
    slots = torch.arange(16, 28).view(2, 6)
    cache, (*places, _, scale, window, _) = (
        write_slots(cache, slots, read_slots(cache, slots + 3).cos()),
        others,
    )
    return paged_attention(query, cache, *others), invariant_paged_attention(
        query, cache, *places, scale, window
    )


def narrow_ops(weight, groups):
    codes, scales, zeros = to_codes(weight, "uint4", 8)
    by_row = to_codes(weight, "fp8", 32)
    return (
        dequantize(codes, scales, zeros, None, "uint4", torch.float32),
        dequantize(codes, scales, zeros, groups, "uint4", torch.float32),
        dequantize(by_row[0], by_row[1][:, :2], None, None, "fp8", torch.float32),
        pack(unpack(groups * 0x01234567, 4, True)),
    )


def rare_exact_ops(model, x):
    x = model(x * model.bias[0])
    return (x.abs() ** 1.5).gather(1, x.argmax(1, keepdim=True)).sum()


def rare_ops(x):
    return (
        record_starts((x > 0).flatten(1).cumsum(1), 3),
        torch.arange(2, 5),
        x.sort(stable=True),
        x.scatter(1, x.argmax(1, keepdim=True), 7.0),
        torch.view_as_real(
            torch.view_as_complex(x[..., :2].flip(0).cos()) * torch.polar(x[..., 0], x[..., 1])
        ),
        aten._safe_softmax(x, 2),
        torch.nn.functional.interpolate(x, scale_factor=2, mode="bicubic"),
    )


def rare_gradients(model, x):
    x, pools = model(x), torch.nn.functional
    results = [
        x.log_softmax(1),
        x.softmax(2),
        x[:, :, 1::2],
        x[:, torch.tensor([0, 3, 3])],
        pools.conv_transpose2d(x, x[0].unsqueeze(1)[..., :2, :2], groups=2),
        pools.conv_transpose2d(x, x.transpose(0, 1)[..., :2, :2]),
        pools.embedding(torch.tensor([[1, 1], [0, 5]]), x[0, 0], scale_grad_by_freq=True),
        pools.max_pool3d(x.unsqueeze(0), 2),
        pools.avg_pool2d(x, 2),
        pools.avg_pool3d(x.unsqueeze(0), 2),
        pools.adaptive_avg_pool2d(x, 4),
        pools.interpolate(x[0], scale_factor=2),
        *(pools.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
    ]
    return sum(each.sin().sum() for each in results)


@pytest.fixture(scope="module")
def examples():
    """For each op, nodes with the contents of their operands and results."""
    torch.manual_seed(0)
    found = defaultdict(dict)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for graph, arguments, weights in example_graphs():
            if len(arguments) == len(graph.arguments):
                known = unsplit(graph, arguments, weights)
                for node in graph.nodes:
                    contents = [[known[value] for value in each] for each in (node.operands, node.results)]
                    found[node.op][node.signature] = node, *contents
    return found


def divided(node, option, operands, count):
    """Run one node under one option. An operand that is to be partial is made from random parts."""
    inputs = [Value.like(each) for each in operands]
    arguments, tensors, options = list(inputs), list(operands), {}
    for slot, layout in enumerate(option.operands):
        if layout == PARTIAL:
            parts = torch.randint(-3, 4, (count, *operands[slot].shape)).to(operands[slot].dtype)
            parts[0] = operands[slot] - parts[1:].sum(0)
            arguments[slot], tensors[slot] = Value.like(parts), parts
            total = Node(
                aten.sum.dim_IntList, (arguments[slot], (0,)), {"dtype": parts.dtype}, (inputs[slot],)
            )
            rule = rule_for(total)
            summed = next(each for each in rule.factors if each.places == ((0, 1), None))
            options[total] = (rule.divided(summed, Cut(1, tuple(range(count + 1)))),)
    options[node.on(inputs)] = (option,)
    graph = Graph(tuple(arguments), {}, {}, tuple(options), node.results)
    whole = dict.fromkeys(arguments, (REPLICATED,))
    return run(
        Assignment(graph, mesh_of(count), whole, options, ((REPLICATED,),) * len(node.results)), tensors
    )


def assert_close(found, expected, operands, message):
    room = 200 if any(each.dtype == torch.bfloat16 for each in operands) else 1
    torch.testing.assert_close(
        list(found), expected, rtol=1e-4 * room, atol=1e-3 * room, equal_nan=True, msg=message
    )


def check_all_options(nodes):
    rng, tried = random.Random(0), 0
    nodes = sorted(nodes, key=lambda each: (not rule_for(each[0]).factors, rng.random()))
    for node, operands, results in nodes[:NODES_OF_A_RULE]:
        rule = rule_for(node)
        for count in (2, 3):
            options = [rule.divided(each, random_cut(each.size, count, rng)) for each in rule.factors]
            for option in [*options, *rule.on_partial_sums()]:
                tried += 1
                found = divided(node, option, operands, count)
                assert_close(found, results, operands, f"{node} under {option}")
    return tried


@pytest.mark.parametrize("op", RULES, ids=str)
def test_rule(examples, op):
    assert examples[op], "no example runs this op; add one to `example_graphs`"
    assert check_all_options(examples[op].values()) or op.overloadpacket is aten.arange


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def turned(tensor):
    backwards = [*reversed(range(tensor.ndim))]
    return tensor.permute(backwards).contiguous().permute(backwards)


@pytest.mark.parametrize("laid_out", [with_gaps, turned])
def test_ops_with_a_rule_take_any_strides(examples, laid_out):
    """Shards and the parts of joined matmuls are views, and capture drops the model's own `contiguous`."""
    for op in RULES:
        for node, operands, results in list(examples[op].values())[:NODES_OF_A_RULE]:
            builder, inputs = Builder(), [Value.like(each) for each in operands]
            shards = [shard_of(each.shape) for each in (*inputs, *node.results)]
            made = on_shards(builder, node.on(inputs), inputs, shards)
            given = dict(zip(inputs, map(laid_out, operands), strict=True))
            known = evaluate(builder.nodes, given | builder.constants)
            assert_close([known[each] for each in made], results, operands, str(node))


def test_ops_that_aten_calls_pointwise(examples):
    ops = [op for op in examples if op not in RULES and torch.Tag.pointwise in op.tags]
    assert sum(check_all_options(list(examples[op].values())[:3]) > 0 for op in ops) > 30
