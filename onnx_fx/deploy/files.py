"""Write a model and its external data so that a failure leaves the old files as they were."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

# Large tensors start at multiples of this, so that runtimes can map them on any system.
_ALIGNMENT = 1 << 16
_SMALLEST_ALIGNED = 1 << 20


class Staging:
    def __init__(self, folder: Path, target: Path) -> None:
        self._folder, self._target = folder, target
        self._data = folder / "data"
        self._data_target = target.with_name(f"{target.name}.data")

    def add_external(self, tensor: onnx.TensorProto, size: int, blocks: Iterable[bytes]) -> None:
        with self._data.open("ab") as file:
            if size >= _SMALLEST_ALIGNED:
                file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._data_target.name, "offset": file.tell(), "length": size}
            file.writelines(blocks)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))

    def commit(self, model: onnx.ModelProto) -> None:
        staged, previous = self._folder / "model", self._folder / "previous"
        staged.write_bytes(model.SerializeToString())
        for path in self._folder.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if not self._data.exists():
            staged.replace(self._target)
            return
        if self._data_target.is_dir():
            raise IsADirectoryError(f"{str(self._data_target)!r} is a folder")
        try:
            with contextlib.suppress(FileNotFoundError):
                self._data_target.replace(previous)
            self._data.replace(self._data_target)
            staged.replace(self._target)
        except BaseException:
            if staged.exists() and os.path.lexists(previous):
                previous.replace(self._data_target)
            elif staged.exists() and not self._data.exists():
                self._data_target.unlink()
            raise


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Staging]:
    """Files are written beside the target, since only there is renaming atomic."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(target.parent)!r}")
    with tempfile.TemporaryDirectory(prefix=".onnx_fx-", dir=target.parent) as folder:
        yield Staging(Path(folder), target)
