"""Scripts that put their model and their batches on a GPU, with `sw.distribute` added."""

import time

import pytest
import torch
from torch.nn import functional as F

import shardwise as sw
from models import text
from scripts import Net, assert_runs_alike, rows
from shardwise.control import passes
from steps import assert_trains_alike, batch_for, sgd, trainable
from tests.api.test_gpu import on_gpu, ranks
from tests.api.test_random_scripts import actions_of, check_script
from tests.api.test_repeats import Moody
from user_scripts import SCRIPTS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("full_precision")]
SLICES = "cuda:0/2"


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_whose_tensors_say_cpu(name):
    assert_runs_alike(SCRIPTS[name], "dp,zero=1", SLICES, 1e-3)


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_random_script(seed):
    check_script(seed, actions_of(seed), SLICES)


@pytest.mark.parametrize("devices", ["cuda:0", SLICES, "nccl"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_a_loop_on_cuda(devices, dtype, tmp_path):
    def training(put):
        model = put(trainable("llama")).cuda() if dtype else put(trainable("llama").cuda())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-2, fused=bool(dtype))
        scaler = torch.amp.GradScaler(enabled=dtype == torch.float16, init_scale=2.0**8)
        for turn in range(6):
            batch = {name: tensor.roll(turn, 0) for name, tensor in on_gpu(batch_for("llama", 4)).items()}
            with torch.autocast("cuda", dtype, dtype is not None):
                output = model(**batch)
                loss = output.loss + F.log_softmax(output.logits, -1).mean() * 0.1
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield loss, norm, str(loss.device), str(output.logits.dtype)
        torch.save(model.state_dict(), tmp_path / "weights")
        yield (
            torch.load(tmp_path / "weights"),
            (loss.detach() + torch.ones(2, device="cuda")).cpu().numpy().tolist(),
        )
        prompt = on_gpu(text(4, side="left"))
        for settings in () if dtype else ({}, {"num_beams": 2}):
            yield model.eval().generate(**prompt, max_new_tokens=3, **settings)

    devices = ranks(2) if devices == "nccl" else devices
    assert_runs_alike(training, "dp,zero=1", devices, 3e-2 if dtype else 1e-3, inline=False)


@pytest.mark.parametrize("devices", ["cuda:0", SLICES])
def test_guesses_between_replayed_graphs(devices):
    def training(put):
        optimizer = sgd(model := put(Moody(200).cuda()))
        for turn in range(14):
            model.is_negative = turn in (5, 6)
            scores = model(rows(100).cuda())
            (loss := scores.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()
        yield scores, model.state_dict()

    assert_runs_alike(training, "tp", devices, 1e-3)


def test_close_leaves_tensors_on_the_gpu_that_they_named():
    with sw.controller(model := sw.distribute(Net().cuda(), SLICES)):
        (scores := model(rows().cuda())).sum().backward()
    tensors = [scores, model.first.weight.data, model.first.weight.grad]
    assert {(type(tensor), tensor.device.type) for tensor in tensors} == {(torch.Tensor, "cuda")}


@pytest.mark.parametrize("when", ["first", "later"])
@pytest.mark.parametrize(
    ("devices", "strategy"), [("cuda:0", "auto"), (SLICES, "cp"), ("nccl", "tp"), ("nccl", "dp")]
)
def test_fused_steps_of_any_shape(monkeypatch, devices, strategy, when):
    """Under "later" the helpers have a minute, and the steps go on meanwhile."""
    monkeypatch.setenv("SHARDWISE_FUSE", when)
    monkeypatch.setattr(passes, "fuses", lambda *_: True)

    def batches():
        for turn in range(30 if when == "later" else 8):
            time.sleep(2 * (when == "later"))
            yield batch_for("llama", 4 + turn % 3, 9 + turn * 7 % 23)

    devices = ranks(2) if devices == "nccl" else devices
    assert_trains_alike(
        trainable("llama"), batches(), devices, strategy=strategy, tolerance=1e-2, inline=False
    )
