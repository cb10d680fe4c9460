"""Quantised models under `torch.compile` multiply integers, in each form that a processor has."""

import pytest

from onnx_fx.library import toolchain
from onnx_fx.library.toolchain import Dot
from tests.library.test_kernels import check


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
@pytest.mark.parametrize("dot", [x for x in Dot if x != toolchain.this_processor().dot])
def test_the_forms_of_other_processors(dot, seed, monkeypatch):
    processor = toolchain.this_processor()._replace(dot=dot)
    monkeypatch.setattr(toolchain, "this_processor", lambda: processor)
    check("levels", seed, threads=1)
