"""Write a model and its external data so that a failure leaves the old files as they were."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from onnx_fx.errors import InputError
from onnx_fx.frontend.read.source import format_of

# Large tensors start at multiples of this, so that runtimes can map them on any system.
_ALIGNMENT = 1 << 16
_SMALLEST_ALIGNED = 1 << 20


def _real_file(path: Path) -> Path:
    """Where a write to the path goes. Renaming must not replace a link, a folder or a device."""
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(real.parent)!r}")
    if real.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder")
    if os.path.lexists(real) and not real.is_file():
        raise InputError(f"{str(path)!r} is not a regular file")
    return real


def _finish(staged: Path, *replaced: Path) -> None:
    """Flush the file, and give it the owner and mode of the first of the others that exists."""
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    if (old := next(filter(Path.exists, replaced), None)) is None:
        return
    if hasattr(os, "chown"):
        for owner in ((-1, old.stat().st_gid), (old.stat().st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(staged, *owner)
    shutil.copymode(old, staged)


class Staging:
    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self._path, self._stack = path, stack
        self._format = format_of(path)
        if self._format == "onnxtxt":
            raise InputError(
                f"{path.suffix} stands for ONNX's text syntax, which cannot hold all of a model; "
                "use .onnx, .json or .textproto"
            )
        self._target = _real_file(path)
        self._staged = self._beside(self._target)
        self._data_name = f"{path.name}.data"
        self._data: tuple[Path, Path] | None = None  # the staged file and its target

    def _beside(self, target: Path) -> Path:
        """A file in a private folder beside the target, since only there is renaming atomic."""
        folder = tempfile.TemporaryDirectory(prefix=".onnx_fx-", dir=target.parent)
        return Path(self._stack.enter_context(folder), "new")

    def _start_data(self) -> tuple[Path, Path]:
        target = _real_file(self._path.with_name(self._data_name))
        other = self._target.with_name(self._data_name)
        if other.exists() and _real_file(other) != target:
            raise InputError(
                f"{str(self._path)!r} links to {str(self._target)!r}, which would go on to read "
                f"the old weights in {str(other)!r}; save to that file, or to a new one"
            )
        return self._beside(target), target

    def add_external(self, tensor: onnx.TensorProto, size: int, blocks: Iterable[bytes]) -> None:
        self._data = self._data or self._start_data()
        with self._data[0].open("ab") as file:
            if size >= _SMALLEST_ALIGNED:
                file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._data_name, "offset": file.tell(), "length": size}
            file.writelines(blocks)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))

    def commit(self, model: onnx.ModelProto) -> None:
        staged = self._staged
        staged.write_bytes(onnx.serialization.registry.get(self._format).serialize_proto(model))
        _finish(staged, self._target)
        if self._data is None:
            staged.replace(self._target)
            return
        data, data_target = self._data
        _finish(data, data_target, self._target)
        previous = data.with_name("previous")
        try:
            with contextlib.suppress(FileNotFoundError):
                data_target.replace(previous)
            data.replace(data_target)
            staged.replace(self._target)
        except BaseException:
            if staged.exists() and previous.exists():
                previous.replace(data_target)
            elif staged.exists() and not data.exists():
                data_target.unlink()
            raise


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Staging]:
    with contextlib.ExitStack() as stack:
        yield Staging(path, stack)
