"""Checkpoints: each device reads its own part, and a bad one is refused by name."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import shardwise as sw
from models import build, inputs_for, text
from parity import assert_same, eager


def on(folder, devices="cpu/3", **options):
    return sw.from_pretrained(folder, devices, strategy="tp", inline=True, **options)


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "mixtral", "bert", "t5", "vit", "resnet"])
def test_equals_the_saved_model(tmp_path, name):
    model, inputs = build(name), inputs_for(name)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    with on(tmp_path) as parallel:
        assert_same(parallel(**inputs), eager(model, **inputs))
        assert all(each.is_meta for each in parallel.model.parameters())
        size = sum(each.nbytes for each in model.parameters())
        assert max(device.parameter_bytes for device in parallel.plan.devices) < 0.6 * size


@pytest.fixture
def folder(tmp_path):
    build("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    return tmp_path


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def test_the_type_is_the_checkpoints_own_by_default(tmp_path):
    build("llama", torch.bfloat16).save_pretrained(tmp_path)
    with on(tmp_path) as parallel:
        assert parallel(**text()).logits.dtype == torch.bfloat16
    reference = tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with on(tmp_path, dtype="float32") as parallel:
        assert_same(parallel(**text()), eager(reference, **text()))


def test_another_model_class(folder):
    with on(folder, model_class=tf.AutoModel) as parallel:
        assert_same(parallel(**text()), eager(build("llama").model, **text()))
    with pytest.raises(sw.Error, match=r"lacks score\.weight"):
        on(folder, model_class=tf.LlamaForSequenceClassification)


def test_a_head_that_is_stored_apart_is_not_tied(folder):
    edit(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    with on(folder) as parallel:
        assert_same(parallel(**text()), eager(build("llama"), **text()))


def test_the_generation_config_is_read(folder):
    edit(folder / "generation_config.json", lambda config: config.update(max_new_tokens=3))
    with on(folder) as parallel:
        assert parallel.generate(**text(1)).shape == (1, 10)


def truncate(folder):
    first_shard(folder).write_bytes(first_shard(folder).read_bytes()[:-100])


def escape(folder):
    edit(
        folder / "model.safetensors.index.json",
        lambda index: index["weight_map"].update(x="../x.safetensors"),
    )


def retype(folder, dtype):
    tensors = load_file(first_shard(folder))
    save_file({key: each.to(dtype) for key, each in tensors.items()}, first_shard(folder))


def pickled_only(folder):
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")


def configure(**changes):
    return lambda folder: edit(folder / "config.json", lambda config: config.update(changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no folder"),
        (truncate, "00001.*truncated"),
        (lambda folder: first_shard(folder).unlink(), "lacks model-00001"),
        (escape, "outside its folder"),
        (pickled_only, "no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").rename(folder / "run.json"), "training run.*export.*model"),
        (lambda folder: (folder / "config.json").rename(folder / "checkpoint.json"), "trainer.export"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read.*config.json"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("[]"), "cannot read.*index"),
        (configure(quantization_config={"quant_method": "hqq"}), r"quantized \(hqq\)"),
        (lambda folder: retype(folder, torch.int8), "quantized"),
        (lambda folder: retype(folder, torch.float8_e4m3fn), "quantized"),
        (configure(intermediate_size=90), "has the shape"),
        (configure(num_hidden_layers=3), "lacks model.layers.2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_checkpoint_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(sw.Error, match=message):
        on(folder)


def test_code_in_a_checkpoint_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    configure(model_type="custom", auto_map={"AutoConfig": "custom.Config"})(folder)
    with pytest.raises(sw.Error, match="custom"):
        on(folder)
    assert not (folder / "ran").exists()


def test_older_checkpoints_keep_generation_settings_in_their_config(folder):
    (folder / "generation_config.json").unlink()
    configure(repetition_penalty=3.0)(folder)
    with on(folder) as parallel:
        assert parallel.generation_config.repetition_penalty == 3


def test_the_files_that_were_opened_are_the_ones_read(folder):
    with on(folder) as kept, on(folder) as overwritten:
        shutil.copytree(folder, copy := folder.with_name(folder.name + "-copy"))
        with on(copy) as deleted:
            shutil.rmtree(copy)
            assert_same(deleted(**text()), kept(**text()))
        first_shard(folder).write_bytes(b"other")
        with pytest.raises(sw.Error, match="has changed since"):
            overwritten(**text())


def test_weights_follow_their_modules(folder):
    model = build("llama")
    with on(folder) as parallel:
        for each in (model, parallel.model):
            del each.model.layers[0]
        assert_same(parallel(**text(), use_cache=False), eager(model, **text(), use_cache=False))
