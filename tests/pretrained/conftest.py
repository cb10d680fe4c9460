import functools

import pytest

import onnx_fx
from tests.support import builder


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Makes the folder of one of the builder's families, once."""

    @functools.cache
    def build(family, precision, *options, provider="cpu"):
        folder = tmp_path_factory.mktemp(family)
        return builder.build(family, precision, folder, *options, provider=provider)

    return build


@pytest.fixture(scope="session")
def opened(built):
    """Loads one of the builder's families in float32, once. Tests must not change it."""

    return functools.cache(lambda family: onnx_fx.from_pretrained(built(family, "fp32")))
