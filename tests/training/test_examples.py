"""The training examples run as they are, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "command",
    [
        "train_loop.py",
        pytest.param("fine_tune_vit.py", marks=pytest.mark.slow),
        pytest.param("train_loop.py --compile", marks=pytest.mark.slow),
        pytest.param("fine_tune_minilm.py", marks=pytest.mark.slow),
        pytest.param("fine_tune_minilm.py --lora", marks=pytest.mark.slow),
    ],
)
def test_accuracy_rises(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    printed = capsys.readouterr().out
    print(printed)
    before, after = map(int, re.findall(r"unseen data \w+: (\d+)%", printed))
    assert before < 80 and after >= 90
