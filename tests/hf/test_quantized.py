"""Quantized checkpoints give the dequantized model's results, and stay narrow on the devices.

Each layout in `fixtures/quantized` was packed, and unpacked into `expected`, by the library that its `source` names.
"""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import shardwise as sw
from models import TOKENS, VOCABULARY, build, text
from parity import assert_divided, assert_same, eager
from scripts import read
from shardwise.control import closing
from shardwise.hf.blank import blank_weights
from shardwise.hf.model import load_reference, open_for_plan, open_pretrained
from shardwise.kernels import quantized
from shardwise.runtime import stored
from shardwise.runtime.tensor_file import FileTensor
from shardwise.sharding.layout import Split
from shardwise.sharding.shards import shard_of
from steps import batch_for, eager_step, sgd

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"
LAYOUTS = json.loads((FIXTURES / "layouts.json").read_text())
TENSORS = load_file(FIXTURES / "layouts.safetensors")
SIZES = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 16, "num_key_value_heads": 2, **TOKENS}
# The fixture is a matrix of 32 outputs and 64 inputs. These models have such matrices before or after their sums.
BUILDERS = {
    "columns": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**SIZES, hidden_size=64, intermediate_size=32, num_attention_heads=2)
    ),
    "rows": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**SIZES, hidden_size=32, intermediate_size=64, num_attention_heads=4)
    ),
    "experts": lambda: tf.MixtralForCausalLM(
        tf.MixtralConfig(
            **SIZES, hidden_size=64, intermediate_size=32, num_attention_heads=4, num_local_experts=3
        )
    ),
    "gpt-oss": lambda: tf.GptOssForCausalLM(
        tf.GptOssConfig(
            **SIZES,
            hidden_size=64,
            intermediate_size=16,
            num_attention_heads=4,
            num_local_experts=2,
            num_experts_per_tok=1,
        )
    ),
}


def saved(folder, layout, kind="rows", settings=(), tensors=()):
    """Each matrix of the fixture's shape is replaced. Returns the model with the publisher's dequantized weights.

    Scales are shrunk by another power of two in each matrix, which tells them apart and rounds nothing.
    """
    torch.manual_seed(0)
    BUILDERS[kind]().save_pretrained(folder)
    own = {key.partition(".")[2]: item for key, item in TENSORS.items() if key.startswith(f"{layout}.")}
    expected, dense = own.pop("expected").float(), load_file(folder / "model.safetensors")
    narrow = dict(dense)
    for number, key in enumerate(key for key, item in dense.items() if item.shape == expected.shape):
        shift, prefix = number % 3, f"{key}_" if layout == "mxfp4" else key.removesuffix("weight")
        del narrow[key]
        dense[key] = expected / 2**shift
        for name, item in (own | dict(tensors)).items():
            if item is not None and "scale" in name:
                item = item - shift if item.dtype == torch.uint8 else (item.float() / 2**shift).to(item.dtype)
            narrow |= {} if item is None else {prefix + name: item.clone()}
    save_file(dense, folder / "model.safetensors", {"format": "pt"})
    reference = tf.AutoModelForCausalLM.from_pretrained(folder)
    save_file(narrow, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = LAYOUTS[layout]["quantization_config"] | dict(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return reference


def narrow_names(controller):
    return {
        name.removesuffix(".<codes>").removesuffix(".mT")
        for name in controller.store.records
        if "<codes>" in name
    }


def assert_narrow(controller, count):
    names = narrow_names(controller)
    assert len(names) == count and names.isdisjoint(controller.store.records)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_publishers_weights(tmp_path, layout):
    reference = saved(tmp_path, layout, "gpt-oss" if layout == "mxfp4" else "experts")
    dtype = TENSORS[f"{layout}.expected"].dtype
    found = load_reference(str(tmp_path), dtype, None).state_dict()
    assert_same(found, reference.to(dtype).state_dict(), 0)


@pytest.mark.parametrize(
    ("layout", "kind", "devices", "strategy", "count"),
    [
        ("gptq-actorder", "rows", "cpu/3", "tp", 4),
        ("awq", "rows", "cpu/3", "tp", 4),
        ("fp8-block", "experts", "cpu/2", "tp", 6),
        ("mxfp4", "gpt-oss", "cpu/2", "tp", 2),
        ("ct-int4-asym-square", "columns", "cpu/2", "pp", 10),
        ("ct-fp8-block-ragged", "rows", "cpu/4", "dp=2,tp=2", 4),
        ("ct-int4-actorder", "experts", "cpu/3", "tp", 6),
        ("fp8-tensor", "experts", "cpu/2", "dp", 6),
        ("ct-int8-channel", "rows", "cpu/5", "tp", 4),
        ("gptq-8bit", "columns", "cpu/2", "cp", 10),
    ],
)
@pytest.mark.quick_cases(0, 2, 3)
def test_a_quantized_checkpoint_stays_narrow(tmp_path, layout, kind, devices, strategy, count):
    saved(tmp_path, layout, kind)
    model, inputs = load_reference(str(tmp_path), "float32", None), text(4, side="left")
    with sw.from_pretrained(tmp_path, devices, strategy=strategy, inline=True) as parallel:
        assert_same(parallel(**inputs).logits, eager(model, **inputs).logits, 1e-4)
        assert all(device.flops for device in parallel.plan.devices)
        tokens = model.generate(**inputs, max_new_tokens=4)
        assert torch.equal(parallel.generate(**inputs, max_new_tokens=4), tokens)
        (completion,) = parallel.generate_batch(inputs["input_ids"][:1].tolist(), max_new_tokens=4)
        assert completion.tokens == model.generate(inputs["input_ids"][:1], max_new_tokens=4)[0, 7:].tolist()
        assert_narrow(parallel._controller, count)


@pytest.mark.parametrize(
    ("layout", "quantize"), [(None, None), (None, "int4"), ("awq", None), ("gptq", None)]
)
def test_a_device_reads_only_its_own_experts(tmp_path, monkeypatch, layout, quantize):
    saved(tmp_path, layout, "experts") if layout else BUILDERS["experts"]().save_pretrained(tmp_path)
    model, sources = open_pretrained(tmp_path, "auto", None, None, quantize)
    source, offsets, ranges = (
        sources[model.model.layers[0].mlp.experts.gate_up_proj],
        set(),
        FileTensor.ranges,
    )
    monkeypatch.setattr(FileTensor, "ranges", lambda self, at: offsets.add(self.offset) or ranges(self, at))
    source.read(shard_of((3, 64, 64), (Split(0, 1, (0, 1, 3)),), (0,)), torch.empty(1, 64, 64))
    assert 3 * len(offsets) == len(source.tensors)


def held(folder, devices, **options):
    """The model with plain weights again, and its logits and plan on the devices."""
    model = sw.distribute(folder, devices, **options)
    with sw.controller(model) as controller, torch.no_grad():
        logits = model(**text()).logits.cpu()
        plan = controller.plan
    return model, logits, plan


@pytest.mark.parametrize(
    ("name", "quantize", "error", "share"),
    [("llama", "int4", 0.15, 0.4), ("mixtral", "int8", 0.01, 0.35), ("gpt2", "fp8", 0.04, 0.45)],
)
def test_quantize_narrows_as_it_loads(tmp_path, monkeypatch, name, quantize, error, share):
    (whole := build(name)).save_pretrained(tmp_path)
    _, _, wide = held(tmp_path, "cpu/3", strategy="tp", inline=True)
    monkeypatch.setitem(stored.ELEMENTS_AT_ONCE, "cpu", 500)
    monkeypatch.setitem(quantized._ELEMENTS_AT_ONCE, "cpu", 500)
    model, logits, plan = held(tmp_path, "cpu/3", strategy="tp", inline=True, quantize=quantize)
    assert_same(logits, eager(model, **text()).logits, 1e-4)
    assert_divided(plan, model, **text())
    pairs = zip(model.parameters(), whole.parameters(), strict=True)
    errors = [(new - old).norm() / old.norm() for new, old in pairs if not new.requires_grad]
    assert errors and 0 < min(errors) <= max(errors) < error
    largest = [max(device.parameter_bytes for device in own.devices) for own in (plan, wide)]
    assert largest[0] < share * largest[1]


def test_a_linear_layer_within_a_router_stays_as_it_is(tmp_path):
    config = tf.AutoConfig.for_model("hunyuan_v1_moe", **SIZES, hidden_size=32, intermediate_size=16)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, sources = open_pretrained(tmp_path, "auto", None, None, "int4")
    layer = model.model.layers[0].mlp
    assert sources[layer.experts.down_proj].is_quantized and not sources[layer.gate.wg.weight].is_quantized


def test_a_classifiers_head_stays_as_it_is(tmp_path):
    tf.AutoModelForSequenceClassification.from_config(build("llama").config).save_pretrained(tmp_path)
    model, sources = open_pretrained(tmp_path, "auto", None, None, "int8")
    assert sources[model.model.layers[0].mlp.up_proj.weight].is_quantized
    assert model.score.weight.requires_grad and not sources[model.score.weight].is_quantized


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("strategy", "options"),
    [("tp", {}), ("dp,zero=3", {"inline": True}), ("pp,microbatches=2", {"inline": True})],
)
def test_lora_trains_over_narrow_weights(tmp_path, strategy, options):
    saved(tmp_path / "base", "awq", "columns")
    model = with_lora(load_reference(str(tmp_path / "base"), "float32", None))
    optimizer, batch = sgd(model), batch_for("llama", 4)
    with sw.Trainer.from_pretrained(
        tmp_path / "base", sgd, "cpu/2", prepare=with_lora, strategy=strategy, **options
    ) as trainer:
        for _ in range(3):
            (loss := model(**batch).loss).backward()
            optimizer.step(), optimizer.zero_grad()
            assert trainer.step(batch).loss == pytest.approx(loss.item(), rel=1e-4)
        assert_narrow(trainer._controller, 10)
        trainer.export(tmp_path / "merged", merge=True)
    merged = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(merged.state_dict(), model.merge_and_unload().state_dict(), 1e-4)


@pytest.mark.parametrize(("layout", "family"), [("fp8-block", "experts"), ("mxfp4", "gpt-oss")])
@pytest.mark.quick_cases(0)
def test_lora_trains_over_narrow_experts(tmp_path, layout, family):
    def prepare(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=4, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
        )
        return peft.get_peft_model(model, config)

    saved(tmp_path, layout, family)
    model = prepare(load_reference(str(tmp_path), "float32", None))
    optimizer, batch = sgd(model), batch_for("llama", 4)
    with sw.Trainer.from_pretrained(
        tmp_path, sgd, "cpu/2", prepare=prepare, strategy="ep", dtype="float32"
    ) as trainer:
        for _ in range(3):
            result = trainer.step(batch)
            assert (result.loss, result.grad_norm) == pytest.approx(
                eager_step(model, optimizer, batch), rel=1e-3
            )


def test_a_step_keeps_no_dequantized_weight_for_its_backward_pass(tmp_path):
    config = tf.LlamaConfig(**SIZES | {"num_hidden_layers": 6}, hidden_size=256, intermediate_size=512)
    tf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with sw.Trainer.from_pretrained(tmp_path, sgd, "cpu", prepare=with_lora, quantize="int4") as trainer:
        trainer.step(batch_for("llama", 1, 4))
        assert trainer.plan.devices[0].peak_bytes < 0.35 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("options", [{}, {"static": True}, {"numerics": "exact"}])
def test_what_is_written_to_a_quantized_weight_counts(tmp_path, options):
    saved(tmp_path, "gptq")
    twin, inputs = load_reference(str(tmp_path), "float32", None), {**text(), "use_cache": False}
    model = sw.distribute(tmp_path, "cpu/2", strategy="tp", inline=True, **options)
    with sw.controller(model), torch.no_grad():
        for step in range(6):
            assert_same(read(model(**inputs).logits), twin(**inputs).logits, 2e-3)
            for own in (model, twin) if step == 3 else ():
                own.model.layers[0].mlp.down_proj.weight.copy_(torch.ones(32, 64).tril())
        assert_narrow(sw.controller(model)._controller, 3)


def test_all_weights_of_a_quantized_checkpoint_can_be_trained(tmp_path):
    saved(tmp_path, "fp8-block")
    model = sw.distribute(tmp_path, "cpu/2", strategy="tp", inline=True)
    twin, batch = load_reference(str(tmp_path), "float32", None), batch_for("llama")
    start = copy.deepcopy(twin.state_dict())
    with sw.controller(model):
        for own in (model, twin):
            optimizer = sgd(own)
            for _ in range(3):
                with torch.no_grad():
                    own(**batch).loss.item()
                own(**batch).loss.backward()
                optimizer.step(), optimizer.zero_grad()
        assert not narrow_names(sw.controller(model)._controller)
    assert_same(model.state_dict(), twin.state_dict(), 1e-4)
    assert not any(map(torch.equal, start.values(), twin.state_dict().values()))


def test_the_commands_take_a_quantized_checkpoint(tmp_path, folder, run):
    base, out, data = (str(tmp_path / name) for name in ("base", "out", "data.txt"))
    saved(Path(base), "ct-int4-asym", "columns")
    tf.AutoTokenizer.from_pretrained(folder).save_pretrained(base)
    Path(data).write_text(" ".join(f"w{number % 50}" for number in range(200)))
    train = ("train", base, "--data", data, "--out", out, "--lora", "2", "--batch", "2", "--length", "16")
    assert run(*train, "--devices", "cpu/2", "--inline", "--steps", "2", "--no-export")[0] == 0
    assert run(*train, "--devices", "cpu", "--steps", "3", "--resume")[0] == 0
    tuned, start = tf.AutoModelForCausalLM.from_pretrained(f"{out}/model"), load_reference(base, "auto", None)
    for (name, new), old in zip(tuned.named_parameters(), start.parameters(), strict=True):
        assert torch.equal(new, old) == ("proj" not in name) and torch.allclose(new, old, atol=1e-3)
    page = tmp_path / "plan.html"
    assert run("plan", base, "--devices", "cpu", "--html", str(page), "--measure")[0] == 0 and page.exists()
    assert run("check", base, "--devices", "cpu/2", "--inline")[0] == 0
    generate = ("generate", folder, "--prompt", "w5 w6", "--max-new-tokens", "3", "--devices", "cpu")
    assert run(*generate, "--quantize", "int8")[:2] == run(*generate)[:2]
    assert "int3" in run(*generate, "--quantize", "int3")[2]


def test_the_command_trains_adapters_over_weights_that_it_narrows(tmp_path, folder, run):
    data, out = tmp_path / "data.txt", tmp_path / "out"
    data.write_text(" ".join(f"w{number % 50}" for number in range(200)))
    flags = ("--data", str(data), "--batch", "2", "--length", "16", "--devices", "cpu/2", "--strategy", "dp")
    train, qlora = (
        ("train", folder, *flags, "--inline", "--out", str(out)),
        ("--quantize", "int4", "--lora", "2"),
    )
    assert "add --lora RANK" in run(*train, "--quantize", "int4")[2]
    assert "one of fp8, int8, int4" in run(*train, "--quantize", "nf4", "--lora", "2")[2]
    status, printed, _ = run(*train, *qlora, "--steps", "2", "--no-export", "--json")
    planned = json.loads(run("plan", folder, "--train", *flags, *qlora, "--json")[1])
    assert status == 0 and planned["weights"] == json.loads(printed)["plan"]["weights"]
    assert any(name.endswith("<codes>") for name in planned["weights"])
    assert "started with --quantize int4, not int8" in run(*train, "--resume", "--quantize", "int8")[2]
    assert "cannot record --quantize" in run(*train, "--resume", "--receipt", str(tmp_path / "receipt"))[2]
    assert run(*train, "--resume", "--steps", "3", "--no-export")[0] == run("export", str(out))[0] == 0
    base = held(folder, "cpu", quantize="int4")[0]
    merged = peft.PeftModel.from_pretrained(base, out / "adapter").merge_and_unload()
    assert_same(tf.AutoModelForCausalLM.from_pretrained(out / "model").state_dict(), merged.state_dict())


def shapes_and_bytes(plan):
    shapes = {name: weight.shape for name, weight in plan.weights.items()}
    return shapes, [device.parameter_bytes for device in plan.devices]


@pytest.mark.parametrize(("layout", "quantize"), [("gptq-actorder", "fp8"), (None, "int4")])
def test_a_plan_counts_the_narrow_bytes(tmp_path, layout, quantize):
    saved(tmp_path, layout, "experts") if layout else BUILDERS["gpt-oss"]().save_pretrained(tmp_path)
    model = sw.distribute(tmp_path, "cpu/2", strategy="ep", inline=True, quantize=quantize)
    with sw.controller(model) as controller, torch.no_grad():
        read(model(**text()).logits)
        (tmp_path / "model.safetensors").rename(tmp_path / ("model.safetensors" if layout else "gone"))
        for own in (model, open_for_plan(tmp_path, "auto", None, quantize)):
            plan = sw.plan(own, text(), "cpu/2", strategy="ep")
            assert shapes_and_bytes(plan) == shapes_and_bytes(controller.plan)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_config_alone_gives_the_parts_of_its_weights(tmp_path, layout):
    saved(tmp_path, layout, "gpt-oss" if layout == "mxfp4" else "experts", {"ignore": ["re:.*0.self_attn"]})
    model, sources = open_pretrained(tmp_path, "auto", None, None)
    blank = blank_weights(model, json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    assert not blank["model.layers.0.self_attn.k_proj.weight"].decoding
    key = "model.layers.1." + ("mlp.experts.gate_up_proj" if layout == "mxfp4" else "self_attn.k_proj.weight")
    found, expected = (
        [part.shape for part in own.decoding[0].operands]
        for own in (blank[key], sources[model.get_parameter(key)])
    )
    assert found == expected


@pytest.mark.parametrize("layout", ["gptq-actorder", "fp8-block-ue8m0"])
@pytest.mark.quick_cases(0)
def test_fused_programs_dequantize_alike(tmp_path, layout):
    saved(tmp_path, layout)
    model, logits, _ = held(tmp_path, "cpu", compile=True, quantize="int4")
    assert_same(logits, eager(model, **text()).logits, 1e-4)


def test_the_model_saves_and_copies_its_dequantized_weights(tmp_path):
    saved(tmp_path / "base", "mxfp4", "gpt-oss")
    model = sw.distribute(tmp_path / "base", "cpu/2", strategy="tp", inline=True)
    with sw.controller(model), torch.no_grad():
        logits = read(model(**text()).logits)
        model.save_pretrained(tmp_path / "again")
        assert_same(read(copy.deepcopy(model)(**text()).logits), logits)
        assert_same(read(model(**text()).logits), logits)
        assert len(narrow_names(sw.controller(model)._controller)) >= 2
    assert_same(
        eager(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "again"), **text()).logits, logits, 1e-4
    )


def test_closing_leaves_large_weights_in_their_files(tmp_path, monkeypatch):
    reference, widened = saved(tmp_path / "base", "awq"), []
    model = sw.distribute(tmp_path / "base", "cpu/2", inline=True)
    with torch.no_grad():
        logits = read(model(**text()).logits)
    monkeypatch.setattr(closing, "MOST_WIDENED", 0)
    with monkeypatch.context() as patched:
        patched.setattr(stored.Stored, "_compute", lambda *_: widened.append(True))
        sw.controller(model).close()
    assert not widened
    model.save_pretrained(tmp_path / "again")
    assert_same(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "again").state_dict(), reference.state_dict(), 1e-2
    )
    assert_same(read(eager(model, **text()).logits), logits)
    with sw.controller(sw.distribute(model, "cpu/3", inline=True)), torch.no_grad():
        assert_same(read(model(**text()).logits), logits)
        assert narrow_names(sw.controller(model)._controller)


@pytest.mark.parametrize("dim", [0, 1])
def test_the_codes_follow_a_pin(tmp_path, dim):
    build("gpt2").save_pretrained(tmp_path)
    _, _, plan = held(tmp_path, "cpu/2", inline=True, quantize="int8", pin={"*.c_fc.weight": f"split({dim})"})
    assert plan.weights["transformer.h.0.mlp.c_fc.weight.mT.<codes>"].layout[0].dim == 1 - dim


@pytest.mark.parametrize(
    ("layout", "settings", "tensors", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, {}, r"quantized \(bitsandbytes\)"),
        ("awq", {"version": "GEMV"}, {}, "version='GEMV'"),
        ("awq", {"zero_point": False}, {}, "without zero points"),
        ("awq", {"group_size": 32}, {}, "do not fit the blocks"),
        ("awq", {}, {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale has an unknown meaning"),
        ("awq", {}, {"act.scales": torch.ones(64)}, "act.scales divide an activation"),
        (
            "fp8-block",
            {},
            {"experts.down": torch.zeros(2, 8, 8).to(torch.float8_e4m3fn)},
            "stacks of experts",
        ),
        ("awq", {}, {"qzeros": None}, "qzeros is missing"),
        ("awq", {}, {"qweight": torch.zeros(64, 8, dtype=torch.int32)}, "do not fit"),
        ("gptq", {"bits": 3}, {}, "bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "marlin"),
        ("gptq", {}, {"g_idx": torch.full((64,), 4, dtype=torch.int32)}, "g_idx does not fit"),
        ("gptq-actorder", {}, {"g_idx": None}, "g_idx is missing"),
        ("ct-int4-sym", {"transform_config": {"config_groups": {"u": 1}}}, {}, "transform_config"),
        ("ct-int4-sym", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
        ("ct-int4-sym", {"format": "nvfp4-pack-quantized"}, {}, "nvfp4"),
        ("ct-int4-sym", {"config_groups": ["group_0"]}, {}, "check its JSON files"),
        ("ct-int4-asym", {}, {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("fp8-block", {}, {"weight": torch.zeros(32, 64, dtype=torch.int8)}, "weight is"),
        ("fp8-block", {}, {"weight_scale_inv": None}, "weight_scale is missing"),
        ("fp8-block", {}, {"weight": torch.zeros(32, 64)}, "has scales"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, layout, settings, tensors, message):
    saved(tmp_path, layout, settings=settings, tensors=tensors)
    with pytest.raises(sw.Error, match=message):
        sw.from_pretrained(tmp_path, "cpu")


def test_bad_uses_of_quantize(tmp_path):
    build("llama").save_pretrained(tmp_path)
    with pytest.raises(sw.Error, match="'fp8', 'int8', 'int4'"):
        sw.from_pretrained(tmp_path, "cpu", quantize="nf4")
    with pytest.raises(sw.Error, match="name or folder"):
        sw.distribute(build("llama"), "cpu", quantize="int8")
    with pytest.raises(sw.Error, match="add adapters"):
        sw.Trainer.from_pretrained(tmp_path, sgd, "cpu", quantize="int8")


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("layout", "kind", "devices", "quantize"),
    [
        ("awq", "rows", "cuda:0", "fp8"),
        ("gptq-actorder", "rows", "cuda:0,cuda:0", "int4"),
        ("fp8-block", "experts", "cuda:0/2", "int8"),
        ("mxfp4", "gpt-oss", "cuda:0", None),
    ],
)
def test_on_a_gpu(tmp_path, layout, kind, devices, quantize, compile):
    saved(tmp_path, layout, kind)
    model, logits, _ = held(tmp_path, devices, strategy="tp", quantize=quantize, compile=compile)
    assert_same(logits, eager(model, **text()).logits, 1e-3)
