"""The disk cache of all that is built. Each file has its checksum beside it."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx_fx.fallbacks import LOG, is_interruption

# Beyond this, the files that were used longest ago are deleted.
MAX_BYTES = 2**29
_CHECKSUM = ".sha256"
# For each folder, how many more bytes this process may add before it sums up all files again.
_ALLOWANCES: dict[Path, int] = {}


@contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_interruption(error):  # a TimeoutError is an OSError
            raise


def _chosen_root() -> str:
    """Dynamo's import sets TORCHINDUCTOR_CACHE_DIR to torch's default, which is no one's choice."""
    moved = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "")
    is_temporary = str(moved.parent) in (tempfile.gettempdir(), "/var/tmp")
    if moved.name and not (is_temporary and moved.name.startswith("torchinductor_")):
        return str(moved)
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="onnx_fx_")


def _folders() -> Iterator[Path]:
    """The cache, if the user has a home, and then a folder that lasts as long as the process."""
    if not (root := _chosen_root()).startswith("~"):
        yield Path(root, "onnx_fx").absolute()
    yield Path(_temporary().name)


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def name_for(content: object, suffix: str) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:32] + suffix


def find(name: str) -> Path | None:
    """The file of this name, unless it is missing or damaged."""
    for folder in _folders():
        with _if_possible():
            if _checksum(folder / name) == (folder / (name + _CHECKSUM)).read_bytes():
                with _if_possible():
                    os.utime(folder / name)
                return folder / name
    return None


def _make_room(folder: Path, added: int) -> None:
    _ALLOWANCES[folder] = _ALLOWANCES.get(folder, 0) - added
    if _ALLOWANCES[folder] >= 0:
        return
    _ALLOWANCES[folder], files = MAX_BYTES // 8, []
    for path in folder.glob(f"*{_CHECKSUM}"):
        with _if_possible():
            status = path.with_suffix("").stat()
            files.append((status.st_mtime, status.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= MAX_BYTES * 7 // 8:
            break
        with suppress(FileNotFoundError):  # another process was quicker
            path.unlink()
            path.with_suffix("").unlink()
        total -= size


def keep(name: str, draft: Path) -> Path:
    """Copy a finished file into the cache, and return its path there."""
    data, mode = draft.read_bytes(), draft.stat().st_mode
    for folder in _folders():
        with _if_possible():
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            _make_room(folder, len(data))
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                for file, content in (name, data), (name + _CHECKSUM, _checksum(draft)):
                    (path := Path(drafts, file)).write_bytes(content)
                    path.chmod(mode)
                    path.replace(folder / file)
            return folder / name
        LOG.info("%s is not writable, so what is built now ends with the process", folder)
    raise OSError("neither the cache nor the temporary folder is writable")


def made(name: str, write: Callable[[Path], object]) -> Path:
    """Have `write` make the file, and keep it in place of any other of this name."""
    with tempfile.TemporaryDirectory() as folder:
        write(draft := Path(folder, name))
        return keep(name, draft)


def cached(content: object, suffix: str, write: Callable[[Path], object]) -> Path:
    """Return the file for this content, which `write` makes if no process has done so yet."""
    name = name_for(content, suffix)
    return find(name) or made(name, write)


@functools.cache
def digest_of(folder: Path, pattern: str) -> str:
    """A hash of some of the package's own files, on which what is built depends."""
    contents = [path.read_bytes() for path in sorted(folder.glob(pattern))]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()
