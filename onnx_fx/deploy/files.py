"""Write a model and its external data so that at every moment the path holds a whole model."""

import contextlib
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx

from onnx_fx.errors import InputError
from onnx_fx.frontend.read.protos import messages
from onnx_fx.frontend.read.source import format_of

# What takes back each step so far. Each is noted before its step, which may then not happen.
Undo = list[Callable[[], object]]

# Large tensors start at multiples of this, so that runtimes can map them on any system.
_ALIGNMENT = 1 << 16
_SMALLEST_ALIGNED = 1 << 20
# The names of folders that no model refers to, and of data that a model refers to in passing.
SCRATCH = ".onnx_fx-scratch-"
_INTERIM = ".onnx_fx-interim-"
_IN_HUB_CACHE = re.compile(
    r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/|/blobs/(\w\w/)?[0-9a-f]{40,64}$"
)


def _real_file(path: Path) -> Path:
    """Where a write to the path goes. Renaming must not replace a link, a folder or a device."""
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(real.parent)!r}")
    if real.is_dir():
        raise IsADirectoryError(f"{str(path)!r} is a folder")
    if os.path.lexists(real) and not real.is_file():
        raise InputError(f"{str(path)!r} is not a regular file")
    if os.path.lexists(path) and _IN_HUB_CACHE.search(real.as_posix()):
        raise InputError(
            f"{str(path)!r} is a file of the Hugging Face cache, which other programs and "
            "revisions take for the published one; save to a new path"
        )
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


def _copy(source: Path, to: Path) -> Path:
    _finish(shutil.copyfile(source, to), source)
    return to


@contextlib.contextmanager
def _lock(folder: Path, is_exclusive: bool) -> Iterator[bool]:
    """Each save shares a lock on its folders, so whoever gets it alone sees only leftovers.

    Yields whether it is held. The system releases the lock of a process that is killed.
    """
    is_held = False
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # it is taken, or the file system has no locks
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
                fcntl.flock(
                    handle, fcntl.LOCK_EX | fcntl.LOCK_NB if is_exclusive else fcntl.LOCK_SH
                )
                is_held = True
        yield is_held


def _clear(folder: Path, prefix: str) -> None:
    """Remove what killed processes left, unless another save is at work in the folder."""
    with _lock(folder, is_exclusive=True) as is_alone:
        for entry in folder.iterdir() if is_alone else ():
            if entry.name.startswith(prefix):
                with contextlib.suppress(OSError):  # it may be another user's
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def scratch(folder: Path, stack: contextlib.ExitStack) -> Path:
    """A private folder in this one, since renaming is atomic only within a file system."""
    _clear(folder, SCRATCH)
    stack.enter_context(_lock(folder, is_exclusive=False))
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder)))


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
        self._home = self.scratch(path.parent)
        self._staged = self.scratch(self._target.parent) / "new"
        self._data_name = f"{path.name}.data"
        self._data: tuple[Path, Path] | None = None  # the staged file and its target
        self.is_committed = False

    def scratch(self, folder: Path) -> Path:
        return scratch(folder, self._stack)

    def _start_data(self) -> tuple[Path, Path]:
        target = _real_file(self._path.with_name(self._data_name))
        other = self._target.with_name(self._data_name)
        if other.exists() and _real_file(other) != target:
            raise InputError(
                f"{str(self._path)!r} links to {str(self._target)!r}, which would go on to read "
                f"the old weights in {str(other)!r}; save to that file, or to a new one"
            )
        return self.scratch(target.parent) / "new", target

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

    def _write(self, model: onnx.ModelProto, to: Path) -> Path:
        to.write_bytes(onnx.serialization.registry.get(self._format).serialize_proto(model))
        _finish(to, self._target)
        return to

    def _switch_to_interim(self, model: onnx.ModelProto, data: Path, undo: Undo) -> Path:
        """Put the new model in place on a copy of its data, so that nothing reads the old data.

        Two files cannot be replaced in one step. A hard link would save the copy, but onnx refuses
        to load such data.
        """
        interim = self._path.with_name(f"{self._data_name}{_INTERIM}{secrets.token_hex(4)}")
        for entry in messages(model):
            if isinstance(entry, onnx.TensorProto) and entry.external_data:
                entry.external_data[0].value = interim.name
        bridge = self._write(model, self._staged.with_name("interim"))
        previous = _copy(self._target, self._staged.with_name("previous"))
        undo.append(lambda: interim.unlink(missing_ok=True))
        _copy(data, self._home / "interim").replace(interim)
        undo.append(lambda: previous.replace(self._target))
        bridge.replace(self._target)
        return interim

    def _replace_data(self, model: onnx.ModelProto, undo: Undo) -> Path | None:
        """Returns the interim copy of the data, if one was needed."""
        assert self._data is not None
        (data, target), interim = self._data, None
        _finish(data, target, self._target)
        if target.exists() and self._target.exists():
            interim = self._switch_to_interim(model, data, undo)
        if target.exists():
            previous = data.with_name("previous")
            undo.append(lambda: previous.exists() and previous.replace(target))
            target.replace(previous)
        else:
            undo.append(lambda: target.unlink(missing_ok=True))
        data.replace(target)
        return interim

    def commit(self, model: onnx.ModelProto) -> None:
        """This may change the model's references to its data."""
        staged = self._write(model, self._staged)
        undo: Undo = []
        try:
            interim = self._data and self._replace_data(model, undo)
            staged.replace(self._target)
        except BaseException:
            # If a step back fails too, the rest is left out, and the new model stays whole.
            for step in reversed(undo) if staged.exists() else ():
                step()
            raise
        self.is_committed = True
        if interim:
            interim.unlink()


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Staging]:
    with contextlib.ExitStack() as stack:
        files = Staging(path, stack)
        yield files
    _clear(path.parent, SCRATCH)
    if files.is_committed:  # before that, the model of a killed save may still need its data
        _clear(path.parent, f"{path.name}.data{_INTERIM}")
