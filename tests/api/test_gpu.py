"""The CUDA paths. With one GPU, naming it twice gives real NCCL ranks that take turns on it."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import shardwise as sw
from models import BUILDERS, build, inputs_for, randomized, text
from parity import Apply, assert_divided, assert_same, eager
from shardwise.backends.cuda import CudaStreams
from shardwise.cluster.parse import parse_cluster
from shardwise.kernels.attention import attention
from shardwise.runtime import in_process
from shardwise.runtime.local_executor import LocalExecutor
from shardwise.runtime.multiproc_executor import MultiprocExecutor
from tests.lowering.test_random_plans import RANDOM_MESHES, check_random_graph
from tests.runtime.test_processes import are_gone, fails_within, rows, troubled_model, workers

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("full_precision")]


def ranks(count):
    return ",".join(f"cuda:{index % torch.cuda.device_count()}" for index in range(count))


def on_gpu(inputs):
    return {name: each.cuda() for name, each in inputs.items()}


def varied(inputs, turn):
    return {name: each.roll(turn, 0) for name, each in on_gpu(inputs).items()}


def check_calls(parallel, model, inputs, tolerance=1e-4):
    """The first call runs op by op, the second records a graph, and the third replays it."""
    results = [parallel(**varied(inputs, turn)) for turn in range(3)]
    assert_same(results, [eager(model, **varied(inputs, turn)) for turn in range(3)], tolerance)


def check_generate(parallel, model):
    for length in (7, 4):
        prompt = {**on_gpu(text(3, length, "left")), "max_new_tokens": 12}
        assert torch.equal(parallel.generate(**prompt), model.generate(**prompt))


def python(*arguments):
    source = Path(sw.__file__).parents[1]
    return subprocess.run(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, cwd=source, check=True
    ).stdout


def are_recorded(parallel):
    return all(runner.replayer.recording for runner in parallel._controller.executor.runners.values())


@pytest.mark.parametrize("name", BUILDERS)
def test_models_on_slices(name):
    model, inputs = build(name).cuda(), inputs_for(name)
    with sw.parallelize(model, "cuda:0/3", strategy="tp") as parallel:
        check_calls(parallel, model, inputs)
        assert_divided(parallel.plan, model, **inputs)
        assert are_recorded(parallel)


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "vit"])
def test_bfloat16(name):
    model, inputs = build(name, torch.bfloat16).cuda(), on_gpu(inputs_for(name, torch.bfloat16))
    with sw.parallelize(model, "cuda:0/4", strategy="dp=2,tp=2") as parallel:
        found = [parallel(**inputs).logits for _ in range(3)][-1]
        assert are_recorded(parallel)
    expected = eager(model, **inputs).logits
    assert (found - expected).abs().median() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("name", "devices", "options"),
    [
        ("llama", "cuda:0", {"compile": True}),
        ("gpt2", "cuda:0/2", {"compile": True}),
        ("mistral", "cuda:0/3+1", {}),
        ("t5", "cuda:0/2", {}),
        ("mixtral", "cuda:0,cuda:0", {"inline": True}),
        ("qwen2", "cuda:0,cpu", {}),
    ],
)
def test_generate_in_one_process(name, devices, options):
    model = build(name).cuda()
    with sw.parallelize(model, devices, strategy="tp", **options) as parallel:
        check_generate(parallel, model)
        assert "cpu" in devices or are_recorded(parallel)


def test_sampling_gives_the_tokens_of_the_cpu():
    model = build("llama")
    prompt = {**text(side="left"), "do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 1}
    with sw.parallelize(model, "cpu") as reference, sw.parallelize(model, "cuda:0", compile=True) as parallel:
        assert torch.equal(parallel.generate(**prompt), reference.generate(**prompt))


def test_the_host_never_waits_inside_a_step():
    model, inputs = build("llama").cuda(), on_gpu(text())
    with sw.parallelize(model, "cuda:0/2", strategy="tp") as parallel:
        check_calls(parallel, model, inputs)
        torch.cuda._sleep(4 * 10**9)
        busy = torch.cuda.current_stream().record_event()
        result = parallel(**inputs)
        assert not busy.query()
        assert_same(result, eager(model, **inputs), 1e-4)


def test_large_transfers_between_slices_on_any_stream():
    layers = [each for _ in range(4) for each in (nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024))]
    model = randomized(nn.Sequential(*layers)).cuda()
    with sw.parallelize(model, "cuda:0/4", strategy="tp") as parallel:
        for turn in range(6):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.randn(2048 + 8 * (turn % 2), 1024, device="cuda")
                assert_same(parallel.submit(x).result(), eager(model, x), 1e-4)


def test_slices_are_recorded_in_step(monkeypatch):
    """cuDNN runs the groups on side streams, which all slices share."""
    layers = [each for _ in range(6) for each in (nn.Conv2d(256, 256, 3, padding=1, groups=4), nn.ReLU())]
    model, turns, switch = randomized(nn.Sequential(*layers)).cuda(), [], CudaStreams.switch_to
    monkeypatch.setattr(
        CudaStreams, "switch_to", lambda streams, device: (turns.append(device), switch(streams, device))
    )
    with sw.parallelize(model, "cuda:0/2", strategy="dp") as parallel:
        for x in torch.randn(4, 8, 256, 14, 14, device="cuda"):
            assert_same(parallel(x), eager(model, x), 1e-4)
    assert len(turns) > 2 * len(layers) and turns == [0, 1] * (len(turns) // 2)


def test_a_recorded_gather_does_not_wait_for_every_earlier_one(monkeypatch):
    """Each dependency delays a replayed kernel by about half a microsecond."""
    from cuda.bindings import driver

    counts, deliver = [], in_process.deliver

    def watched(*arguments):
        if torch.cuda.is_current_stream_capturing():
            counts.append(driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)[-1])
        deliver(*arguments)

    monkeypatch.setattr(in_process, "deliver", watched)
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(256, 256), nn.Tanh()))).cuda()
    with sw.parallelize(model, "cuda:0/4", strategy="tp", pin={"*.weight": "split(0)"}) as parallel:
        for x in torch.randn(4, 512, 256, device="cuda"):
            assert_same(parallel(x), eager(model, x), 1e-4)
    assert len(counts) >= 4 * 11 and 0 < max(counts) <= 12


def test_a_replay_survives_the_graphs_of_torch_compile():
    model, x = nn.Linear(16384, 1024, bias=False).cuda().bfloat16(), torch.randn(1, 16384).cuda().bfloat16()
    compiled = torch.compile(torch.mm, backend="cudagraphs")
    with sw.parallelize(model, "cuda:0") as parallel:
        expected = [parallel(x) for _ in range(3)][-1]
        for _ in range(3):
            compiled(x, model.weight.detach().T)
        torch.cuda.empty_cache()
        assert torch.equal(parallel(x), expected)


@pytest.mark.parametrize("devices", ["cuda:0/4", "cuda:0/5"], ids=["all", "one is left out"])
def test_random_plans_on_slices(devices):
    cluster = parse_cluster("cuda:0/4")
    with contextlib.closing(LocalExecutor(dict(enumerate(parse_cluster(devices).devices)))) as executor:
        for seed in range(20):
            check_random_graph(seed, *RANDOM_MESHES[seed % 4], executor=executor, cluster=cluster)


def test_sibling_matmuls_of_few_rows_are_one_kernel(monkeypatch):
    from shardwise.kernels import triton_skinny_gemm as triton_skinny_gemm

    class Siblings(torch.nn.Module):
        def __init__(self, terms, bias):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(terms, each, bias) for each in (2051, 33, 64))

        def forward(self, x):
            return [each(x) for each in self.layers]

    counts, products = [], triton_skinny_gemm.fused_skinny_gemm
    monkeypatch.setattr(
        triton_skinny_gemm,
        "fused_skinny_gemm",
        lambda *given: counts.append(len(given[1])) or products(*given),
    )
    cases = [(1, 301, True, torch.float32), (1, 2304, False, torch.float16), (5, 520, True, torch.bfloat16)]
    for height, terms, bias, dtype in [*cases, *((own, 1024, False, torch.bfloat16) for own in (16, 100))]:
        model, counts[:] = Siblings(terms, bias).to("cuda", dtype), []
        with sw.parallelize(model, "cuda:0", compile=True) as parallel:
            for _ in range(3):
                x = torch.randn(height, terms, device="cuda", dtype=dtype)
                tolerance = 1e-4 if dtype == torch.float32 else 2e-2
                torch.testing.assert_close(parallel(x), model(x), atol=tolerance, rtol=tolerance)
        assert set(counts) == {3}


def test_an_op_that_waits_for_the_host_is_not_recorded():
    for function in (lambda x: torch.linalg.inv(x), lambda x: x.index_put((x[..., 0] > 1,), x[0, 0])):
        with sw.parallelize(Apply(function), "cuda:0") as parallel:
            check_calls(parallel, parallel.model, {"x": torch.randn(3, 4, 4) + 4 * torch.eye(4)})
            assert not are_recorded(parallel)


@pytest.mark.parametrize(
    ("dtype", "heads", "groups", "length", "keys", "width"),
    [
        (torch.float32, 6, 2, 1, 1000, 40),
        (torch.bfloat16, 32, 8, 1, 5000, 128),
        (torch.float16, 3, 3, 5, 77, 256),
    ],
)
def test_attention_of_few_queries(dtype, heads, groups, length, keys, width):
    query = torch.randn(3, heads, length, width, dtype=dtype)
    key, value = torch.randn(2, 3, groups, keys, width, dtype=dtype)
    hidden = torch.arange(keys) >= torch.tensor([keys, keys // 3, 0]).view(3, 1, 1, 1)
    mask = torch.randn(3, heads, length, keys, dtype=dtype).masked_fill(hidden, -torch.inf)
    expected = attention(*(each.double() for each in (query, key, value, mask)), False, 0.2)
    found = attention(*(each.cuda() for each in (query, key, value, mask)), False, 0.2)
    assert_same(found.cpu().double(), expected, 1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(("count", "options"), [(2, {"compile": True}), (3, {})])
def test_nccl(count, options):
    model = build("llama").cuda()
    with sw.parallelize(model, ranks(count), strategy="tp", **options) as parallel:
        check_calls(parallel, model, text())
        assert_divided(parallel.plan, model, **text())
        check_generate(parallel, model)
        processes = workers(parallel)
        for process in [psutil.Process(), *processes]:
            listening = [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
            assert all(address.endswith(("127.0.0.1", "::1")) for address in listening)
    assert are_gone(processes, 0)


@pytest.mark.parametrize("sizes", [(3,), (2, 2)], ids=str)
def test_random_plans_on_nccl(sizes):
    cluster = parse_cluster(ranks(torch.Size(sizes).numel()))
    with contextlib.closing(MultiprocExecutor(cluster, 60)) as executor:
        for seed in range(10):
            mesh = ((), 3) if sizes == (3,) else ((2,), 2)
            check_random_graph(seed, *(mesh if seed % 2 else [sizes]), executor=executor, cluster=cluster)


def test_a_checkpoint_on_nccl_and_a_bad_token(tmp_path):
    model = build("mixtral")
    model.save_pretrained(tmp_path)
    with sw.from_pretrained(tmp_path, ranks(2), strategy="tp") as parallel:
        check_calls(parallel, model.cuda(), text())
        with fails_within(5, sw.Error, "out of range"):
            parallel(**on_gpu({**text(), "input_ids": text()["input_ids"] + 50}))


def test_an_nccl_rank_that_raises_or_is_killed():
    model = troubled_model()
    with sw.parallelize(model, ranks(2), strategy="dp") as parallel:
        assert_same(parallel(rows(3)), eager(model, rows(3)))
        with fails_within(5, sw.Error, "a bad row"):
            parallel(rows(-1))
        parallel(rows(3))
        workers(parallel)[1].kill()
        time.sleep(0.1)
        with fails_within(5, sw.DeviceLost, "was killed"):
            parallel(rows(3))


def test_autocast():
    def forward(x, layer):
        with torch.autocast("cuda", enabled=False):
            wide = layer(x)
        return wide, layer(x)

    model, x = Apply(forward, layer=nn.Linear(64, 64)).cuda(), torch.randn(4, 64, device="cuda")
    with sw.parallelize(model, "cuda:0/2", strategy="tp") as parallel, torch.autocast("cuda"):
        assert_same(parallel(x), eager(model, x), 5e-3)


def test_the_check_command(tmp_path):
    build("llama", torch.bfloat16).save_pretrained(tmp_path)
    assert "OK: equals one device" in python(
        "-m", "shardwise", "check", tmp_path, "--devices", "cuda:0/3", "--strategy", "tp"
    )


def test_a_device_side_assertion_fails_the_next_call():
    script = """if True:
        import torch, shardwise as sw
        with sw.parallelize(torch.nn.Embedding(4, 4), "cuda:0") as parallel:
            try:
                parallel(torch.tensor([9]).cuda())
                parallel(torch.tensor([1]))
            except sw.Error as error:
                print(error)
    """
    assert "device-side assert" in python("-c", script)
