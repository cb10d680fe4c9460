"""The code in the manual runs, and its links lead somewhere."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _code(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.fixture
def _in_a_clone(tmp_path, monkeypatch):
    for folder in ("examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()


@pytest.mark.usefixtures("_in_a_clone")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("page", filter(_code, PAGES), ids=lambda page: page.name)
def test_the_code_runs(page, backend, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    Path("page.py").write_text(_code(page))
    defined = runpy.run_path("page.py", run_name="__main__")
    assert any(not name.startswith("__") for name in defined)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.M))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_demo_matches_onnxruntime(capsys):
    with torch.enable_grad():
        runpy.run_path(str(ROOT / "examples" / "compile_loop.py"))
    assert "The outputs match onnxruntime's." in capsys.readouterr().out
