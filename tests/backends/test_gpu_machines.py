"""Machines other than a sound H100: older GPUs, no compiler, broken links. Their paths are forced here."""

import functools
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers as tf

import shardwise as sw
from models import build, text
from parity import assert_divided, eager
from shardwise.backends import fusion
from shardwise.cluster.parse import parse_cluster
from shardwise.kernels import attention_gradient, support
from shardwise.profiling.measure import _measured_here
from shardwise.runtime.tensor_file import Block
from tests.api.test_gpu import are_recorded, check_calls, check_generate, on_gpu, python, ranks
from tests.runtime.test_loading import check_random_reads
from tests.runtime.test_routes import deep_llama

pytestmark = pytest.mark.gpu


def test_any_elements_reach_the_gpu(tmp_path, monkeypatch):
    check_random_reads(tmp_path, monkeypatch, "cuda")


def test_a_lone_gpu_loads_its_weights_once_and_before_the_first_call(tmp_path, monkeypatch):
    (model := build("mixtral")).save_pretrained(tmp_path)
    sizes, read = [], Block.read
    monkeypatch.setattr(
        Block, "read", lambda block, *rest: sizes.append(block.out.nbytes) or read(block, *rest)
    )
    with sw.from_pretrained(tmp_path, "cuda:0") as parallel:
        parallel._controller.finish()
        assert sum(sizes) == (total := sum(weight.nbytes for weight in model.parameters()))
        check_calls(parallel, model.cuda(), text())
        check_generate(parallel, model)
    assert sum(sizes) == total
    sw.from_pretrained(tmp_path, "cuda:0").close()
    with (
        sw.from_pretrained(tmp_path, "cuda:0", memory="1KiB") as capped,
        pytest.raises(sw.Error, match="memory"),
    ):
        capped(**text())


@pytest.fixture
def t4(monkeypatch):
    """What such a GPU lacks is an error."""
    monkeypatch.setattr(support, "capability", lambda *_: (7, 5))

    def refusing(function, is_missing):
        @functools.wraps(function)  # Inductor tells its library kernels apart by name
        def guarded(*args, **kwargs):
            assert not is_missing(*args, **kwargs), f"{function} on a T4"
            return function(*args, **kwargs)

        return guarded

    def has_bfloat16(*args, **_):
        return any(getattr(item, "dtype", None) == torch.bfloat16 for item in args)

    def widens(*args, out_dtype=None, **_):
        return out_dtype and has_bfloat16(*args)

    def lacks_kernel(*args, enable_gqa=False, **_):
        return enable_gqa or has_bfloat16(*args)

    kernels = mock.Mock(wraps=torch.ops.aten)  # Inductor must still find the real ops
    monkeypatch.setattr(attention_gradient, "aten", kernels)
    for owner, name, is_missing in [
        (torch, "mm", widens),
        (torch, "addmm", widens),
        (torch.nn.functional, "grouped_mm", lambda rows, *_, **__: rows.is_cuda),
        (sys.modules["shardwise.kernels.attention"], "scaled_dot_product_attention", lacks_kernel),
        (kernels, "_scaled_dot_product_efficient_attention", has_bfloat16),
        (kernels, "_scaled_dot_product_flash_attention", lambda *_, **__: True),
        (kernels, "_scaled_dot_product_cudnn_attention", lambda *_, **__: True),
    ]:
        monkeypatch.setattr(owner, name, refusing(getattr(owner, name), is_missing))
    monkeypatch.setattr(fusion, "fuse", refusing(fusion.fuse, lambda _, operands: has_bfloat16(*operands)))


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", torch.bfloat16), ("llama", torch.float16)])
def test_a_checkpoint_runs_in_its_own_type_before_ampere(tmp_path, request, name, dtype):
    build(name, dtype).save_pretrained(tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager").cuda()
    inputs = on_gpu({"input_ids": text(3, 24)["input_ids"]})
    expected = eager(model, **inputs).logits
    request.getfixturevalue("t4")
    with sw.from_pretrained(tmp_path, "cuda:0/3", strategy="tp", compile=dtype == torch.bfloat16) as parallel:
        found = [parallel(**inputs).logits for _ in range(3)][-1]
        assert parallel.generate(**inputs, max_new_tokens=5, min_new_tokens=5).shape == (3, 29)
    assert found.dtype == dtype and (found - expected).abs().median() < 0.02 * expected.std()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_training_under_autocast_before_ampere(request, dtype):
    model, reference, ids = build("llama").cuda(), build("llama").cuda(), text(4, 24)["input_ids"].cuda()
    with torch.autocast("cuda", dtype):
        reference(input_ids=ids, labels=ids).loss.backward()
    request.getfixturevalue("t4")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with sw.Trainer(model, optimizer, "cuda:0/2", strategy="tp,microbatches=2", autocast=dtype) as trainer:
        trainer.step({"input_ids": ids, "labels": ids})
    for after, before in zip(model.parameters(), reference.parameters(), strict=True):
        assert (before - after - before.grad).norm() < 0.05 * before.grad.norm()


def test_the_probes_run_before_ampere(t4):
    names = [f"{kernel}.bfloat16" for kernel in ("thin", "causal_attention", "causal_attention_backward")]
    (curves,) = _measured_here(parse_cluster("cuda:0"), names, False, False).curves
    assert curves.keys() == set(names) and all(rate > 0 for curve in curves.values() for _, rate in curve)


def test_experts_in_float16_are_replayed():
    model = build("mixtral", torch.float16).cuda()
    with sw.parallelize(model, "cuda:0/2", strategy="tp") as parallel:
        check_calls(parallel, model, text(), 1e-2)
        assert are_recorded(parallel)


def test_without_a_compiler_a_large_model_runs_unfused(tmp_path, monkeypatch):
    build("mixtral").save_pretrained(tmp_path)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    script = f"""if True:
        import sys, torch, transformers, shardwise as sw, shardwise.compiler.compiled_function
        shardwise.compiler.compiled_function.SMALLEST_FUSED_MODEL = 0
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        ids = torch.tensor([[5, 9, 4]])
        with sw.from_pretrained({str(tmp_path)!r}, "cuda:0/3", strategy="tp") as parallel:
            print(torch.equal(parallel.generate(ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6)))
    """
    assert python("-c", script).strip() == "True"


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Has each worker run some Python first."""

    def install(source):
        (tmp_path / "sitecustomize.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return install


STUCK = """
import os, torch, torch.distributed as dist
launch = dist.batch_isend_irecv
def stuck(operations):
    works = launch(operations)
    torch.cuda._sleep(10**12)
    return works
if "NCCL_P2P_DISABLE" not in os.environ:
    dist.batch_isend_irecv = stuck
"""


def test_a_transfer_that_hangs_takes_another_route(in_workers, capfd):
    in_workers(STUCK)
    model = build("llama").cuda()
    with sw.parallelize(model, ranks(2), strategy="tp") as parallel:
        check_calls(parallel, model, text())
        assert [detour.variable for detour in parallel._controller.executor.detours()] == ["NCCL_P2P_DISABLE"]
    assert capfd.readouterr().err.count("set NCCL_P2P_DISABLE=1") == 1


ONE_RANK_DIFFERS = """
import os, torch, torch.distributed as dist
from shardwise.backends import cuda_graphs
from shardwise.runtime.program_runner import ProgramRunner
watch, execute = cuda_graphs.watching_for_waits, ProgramRunner.execute
def failing(self, *given, **named):
    outputs = execute(self, *given, **named)
    if dist.get_rank() == 1 and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("no room for the graph")
    return outputs
def replay(graph):
    raise AssertionError("one rank replays alone")
if os.environ["FAULT"] == "waits":
    cuda_graphs.watching_for_waits = lambda function: (watch(function)[0], dist.get_rank() == 1)
else:
    ProgramRunner.execute = failing
torch.cuda.CUDAGraph.replay = replay
"""


@pytest.mark.parametrize("fault", ["waits", "fails"])
def test_no_rank_replays_a_graph_unless_all_do(in_workers, monkeypatch, fault):
    monkeypatch.setenv("FAULT", fault)
    in_workers(ONE_RANK_DIFFERS)
    model = build("llama").cuda()
    with sw.parallelize(model, ranks(2), strategy="tp", timeout=60) as parallel:
        for _ in range(2):
            check_calls(parallel, model, text())


def test_far_stages_share_a_communicator_also_with_expandable_segments(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    model = deep_llama(3).cuda()
    with sw.parallelize(model, ranks(3), strategy="pp") as parallel:
        check_calls(parallel, model, text())
        assert_divided(parallel.plan, model.cpu(), **text())
        check_generate(parallel, model.cuda())
        assert parallel._controller.programs.of_plan(parallel.plan)[0].far_pairs


def test_the_doctor_on_nccl():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "shardwise", "doctor", "--devices", ranks(3), "--json"]
    report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)
    assert report["ok"] and "builds and runs" in str(report), report
    assert sum("<->" in check["check"] for check in report["checks"]) == 3
