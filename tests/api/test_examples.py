"""The scripts in examples/ run, here on a tiny checkpoint."""

import re
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        torch.manual_seed(0)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        # As `__main__`, the tests' forked workers would run it too.
        exec(compile((EXAMPLES / name).read_text(), name, "exec"), scope := {"__name__": "example"})
        scope.get("main", bool)()
        return capsys.readouterr().out

    return run


def test_custom_op(example):
    printed = example("custom_op.py")
    first, last, difference = map(float, re.findall(r"(?:from|to|device:) (\d+\.\d+)", printed))
    assert last < first / 2 and difference < 0.01
    assert "Plan tp=2" in printed and "replicated" not in printed


def test_generate(example, folder):
    assert re.match(r"(w\d+\s+)+Plan tp=2", example("generate.py", folder, "w7 w8"))


def test_finetune(example, folder, tmp_path):
    losses = re.findall(r"loss (\S+)", example("finetune.py", folder, str(tmp_path / "tuned")))
    assert float(losses[-1]) < float(losses[0])
    assert (tmp_path / "tuned" / "tokenizer.json").exists()


def test_grpo(example, folder):
    printed = example("grpo.py", "--model", folder, "--devices", "cpu", "--steps", "2")
    assert len(re.findall(r" 0 of \d+ ratios are not 1", printed)) == 2
