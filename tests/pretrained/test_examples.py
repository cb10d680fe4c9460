"""The examples with real models. The builder makes those, so they need nothing but the hub."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*command):
        monkeypatch.setattr(sys, "argv", list(command))
        runpy.run_path(str(EXAMPLES / command[0]), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_onnxruntime_gives_the_new_answer(run):
    before, after = (line for line in run("tune_smollm2.py").splitlines() if "onnxruntime " in line)
    assert "walrus" not in before and after.endswith("A walrus named Bartholomew.")


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the sentence")
def test_whisper_transcribes(run):
    text = "The quick brown fox jumps over the lazy dog. Today is a good day."
    subprocess.run(["espeak-ng", "-s", "140", "-w", "said.wav", text], check=True)
    build = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", "openai/whisper-tiny"]
    build += ["-o", "whisper", "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run(build, check=True)
    assert "a good day" in run("transcribe.py", "whisper", "said.wav")
