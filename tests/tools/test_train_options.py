"""What `shardwise train` offers around its steps: evaluation, schedules, adapters, tracking, settings and export."""

import contextlib
import importlib.machinery
import json
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers as tf

from shardwise.tools.finetune.settings import Settings
from tuning import ON_CPU, answer, metrics, save_model, user, write_lines

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHAT = {"messages": [user("Hi"), answer("Yo")]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def train(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "chats.jsonl", [CHAT] * 4)
    common = "--data", "chats.jsonl", "--out", "out", "--batch", "2", *ON_CPU
    return lambda *more, model=model: run("train", model, *common, *more)


def reply(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_tensors="pt")
    tokens = tf.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=9)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def test_the_best_checkpoint_is_kept_and_can_be_exported(train, run, model):
    held = [
        {"messages": [user("Hi"), answer(text)]} for text in ("Yo", "Ya", "Y", "Yo" + "u" * 30, "Yes", "Yo")
    ]
    flags = ("--eval-data", write_lines(Path("held.jsonl"), held), "--eval-every", "2", "--keep", "1")
    assert train(*flags, "--lr", "0.02", "--steps", "14", "--no-export")[0] == 0
    assert "evaluated on other data" in train("--resume", "--steps", "15")[2]
    status, printed, _ = train(*flags, "--resume", "--steps", "15", "--no-export")
    losses = {row["step"]: row["eval_loss"] for row in metrics(Path("out")) if "eval_loss" in row}
    best = min(losses, key=losses.get)
    assert status == 0 and list(losses) == [*range(2, 15, 2), 15] and f"lowest at step {best}," in printed
    assert {path.name for path in Path("out").glob("step-*")} == {f"step-{best}", "step-15"}
    assert f"step {best} " in run("export", "out", "--best")[1]
    tuned, tokenizer = (
        tf.AutoModelForCausalLM.from_pretrained("out/model"),
        tf.AutoTokenizer.from_pretrained(model),
    )
    tokens = []
    for chat in held:
        ids = tokenizer.apply_chat_template(chat["messages"], return_tensors="pt")["input_ids"]
        tokens += torch.nn.functional.cross_entropy(
            tuned(ids).logits[0, 20:-1], ids[0, 21:], reduction="none"
        )
    assert losses[best] == pytest.approx(torch.stack(tokens).mean().item(), 1e-4)
    assert Path("out/loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_rate_rises_and_falls_by_default():
    rates = list(map(Settings.of({"model": "m"}, None).scheduled(100).rate, range(101)))
    assert rates[:5] == pytest.approx([1e-5, 2e-5, 3e-5, 4e-5, 5e-5]) and rates[100] == pytest.approx(5e-6)
    assert rates[5:] == sorted(set(rates[5:]), reverse=True)
    constant = Settings.of({"model": "m", "warmup": 0, "decay": 0, "lora": 8}, None).scheduled(100)
    assert {constant.rate(step) for step in range(100)} == {2e-4}


@pytest.mark.parametrize("lora", [(), ("--lora", "8")])
def test_a_base_model_learns_to_stop(train, lora):
    assert train("--steps", "30", "--lr", "0.02", *lora)[0] == 0
    assert reply("out/model") == "Yo<end>"


def test_the_export_has_the_template_and_the_processor(train, run, tmp_path):
    base = save_model(tmp_path / "base", None)
    Path(base, "preprocessor_config.json").write_text('{"size": 8}')
    assert (
        train("--steps", "30", "--lr", "0.02", "--no-export", model=base)[0] == run("export", "out")[0] == 0
    )
    assert reply("out/model") == "Yo<eos>"
    assert Path("out/model/preprocessor_config.json").read_text() == '{"size": 8}'


def test_the_settings_of_adapters(train):
    assert "names q_prj, which the model lacks" in train("--lora", "2", "--lora-targets", "q_prj,v_proj")[2]
    assert "add --lora" in train("--lora-alpha", "3")[2]
    flags = "--lora", "2", "--lora-alpha", "3", "--lora-dropout", "0.25", "--lora-targets", "q_proj,v_proj"
    assert train(*flags)[0] == 0
    config = json.loads(Path("out/adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (2, 3, 0.25)
    assert {name.rpartition(".")[2] for name in config["target_modules"]} == {"q_proj", "v_proj"}


@pytest.mark.quick_cases()
def test_adapters_for_a_mixtures_experts(train, model, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = tf.Qwen3MoeConfig(
        **sizes,
        vocab_size=tf.AutoConfig.from_pretrained(model).vocab_size,
        num_experts=4,
        num_experts_per_tok=2,
    )
    tf.Qwen3MoeForCausalLM(config).save_pretrained(folder := tmp_path / "mixture")
    tf.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    assert train("--lora", "2", "--lora-targets", "gate_proj,up_proj,down_proj", model=str(folder))[0] == 0
    adapter = json.loads(Path("out/adapter/adapter_config.json").read_text())
    assert set(adapter["target_parameters"]) == {"gate_up_proj", "down_proj"}


def test_trackers_get_each_step_also_after_a_resume(train, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged, ids = [], []
    wandb = types.ModuleType("wandb")
    wandb.__spec__ = importlib.machinery.ModuleSpec("wandb", None)
    session = types.SimpleNamespace(log=logged.append, define_metric=lambda *_, **__: None)
    wandb.init = lambda **given: ids.append(given["id"]) or contextlib.nullcontext(session)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    flags = "--report-to", "tensorboard", "--report-to", "wandb", "--eval-share", "0.25", "--no-export"
    assert train(*flags, "--steps", "2")[0] == train(*flags, "--steps", "3", "--resume")[0] == 0
    rows, board = metrics(Path("out")), events.EventAccumulator("out/tensorboard").Reload()
    for name, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert [event.value for event in board.Scalars(name)] == pytest.approx([row[key] for row in rows])
        assert [entry[name] for entry in logged] == [row[key] for row in rows]
    assert len(ids) == 2 and ids[0] == ids[1]


def test_a_dry_run_marks_the_learned_tokens_and_writes_nothing(train):
    write_lines(Path("chats.jsonl"), [{"prompt": "[red]\x1b[2J", "completion": "Yo", "id": 1}])
    status, printed, _ = train("--dry-run")
    assert status == 0 and "<bos><turn>user:[red]\\x1b[2J<end><turn>assistant:[[Yo<end>]]\n" in printed
    assert "records: 1; tokens: 31, with 3 to learn" in printed and "not used: 'id'" in printed
    assert not Path("out").exists()


def test_settings_come_from_yaml_and_flags_win(run, model, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"ask": "Hi", "output": "Yo"}])
    (config := tmp_path / "run.yaml").write_text(
        f"model: {model}\ndata: [{data}, {data}]\nLR: 1e-4\nweight_decay: 0.1\nbatch: 3\nshuffle: no\nseed:\n"
        "lora: 2\nlora-targets: [q_proj, v_proj]\ncolumn: {prompt: ask}\njson: true\n"
    )
    found = json.loads(run("train", "--config", str(config), "--batch", "5", "--dry-run")[1])
    expected = {
        "lr": 1e-4,
        "weight_decay": 0.1,
        "batch": 5,
        "shuffle": False,
        "lora_targets": "q_proj,v_proj",
    }
    assert found["records"] == 2 and expected.items() <= found["settings"].items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nepocs: 2", "line 2: there is no setting 'epocs'; did you mean epochs?"),
        ("lr: 1\nLR: 2", "line 2: lr is set twice"),
        ("batch: 0", "line 1: batch is invalid"),
        ("lr: 0,5", "line 1: lr is invalid"),
        ("lora: {rank: 8}", "lora must be a plain value"),
        ("out: !!python/object/apply:os.getcwd []", "out must be a plain value"),
        ("lr: [1", "cannot read the settings"),
        ("", "holds no settings"),
    ],
)
def test_a_mistake_in_the_yaml_is_named(train, text, message):
    Path("run.yaml").write_text(text)
    status, _, errors = train("--config", "run.yaml")
    assert status == 1 and message in errors and errors.count("\n") == 1


@pytest.mark.parametrize(("version", "file"), [(2, "records.jsonl"), (2, "lines.csv"), (3, "chats.jsonl")])
def test_a_stored_run_goes_on_with_the_same_numbers(run, tmp_path, monkeypatch, version, file):
    """The fixtures are runs that were stopped half-way, and their metrics without that stop."""
    name = Path(file).stem
    shutil.copytree(FIXTURES / "run-v2/model", tmp_path / "model")
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"run-v{version}", tmp_path, dirs_exist_ok=True))
    stored = Path(name, "run.json")
    stored.write_text(stored.read_text().replace('"model": "model"', f'"model": "{Path("model").resolve()}"'))
    receipt, contents = f"{name}/receipt.json", Path(file).read_text()
    command = "train", "model", "--data", file, "--out", name, "--resume", "--receipt", receipt, *ON_CPU
    Path(file).write_text(contents.replace(" a ", " b ", 1).replace(" g", " h", 1))
    assert "differs from the data" in run(*command, "--steps", "10")[2]
    Path(file).write_text(contents)
    assert run(*command, "--steps", "10")[0] == run(*command, "--steps", "12")[0] == 0
    unbroken = [json.loads(line) for line in Path(f"{name}-unbroken.jsonl").read_text().splitlines()]
    keys = unbroken[0].keys() - {"seconds"}
    found, expected = (
        [{key: row[key] for key in keys} for row in rows] for rows in (metrics(Path(name)), unbroken)
    )
    assert found == expected and json.loads(stored.read_text())["version"] == 3
    assert "12 steps have the receipt's bits" in run("verify", receipt, *ON_CPU)[1]
