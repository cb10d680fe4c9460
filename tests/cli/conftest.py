import json
from typing import NamedTuple

import onnx
import pytest

from onnx_fx.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path):
    """Runs the command in this process. A ModelProto among the arguments becomes a file."""

    def as_text(argument):
        if not isinstance(argument, onnx.ModelProto):
            return str(argument)
        onnx.save(argument, tmp_path / "model.onnx")
        return str(tmp_path / "model.onnx")

    def run(*arguments):
        result = Run(main(list(map(as_text, arguments))), *capsys.readouterr())
        assert "Traceback" not in result.err
        return result

    return run
