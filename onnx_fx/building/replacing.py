"""Put a new build in the place of an earlier one, and of nothing else."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnx_fx.building.writing import MANIFEST
from onnx_fx.deploy.files import SCRATCH, scratch
from onnx_fx.errors import InputError


def _earlier_build(folder: Path) -> list[Path]:
    """What the folder holds, which must all be a build's files, or what Python and make left."""
    own = set()
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        own = {*listed, *(f"{name[:-2]}.o" for name in listed if name[-2:] == ".c"), "__pycache__"}
    entries = [x for x in folder.iterdir() if not x.name.startswith(SCRATCH)]
    for path in [x for entry in entries for x in (entry, *entry.rglob("*"))]:
        name = path.relative_to(folder).as_posix()
        if name not in own and not path.match("__pycache__/__init__.*.pyc"):
            raise InputError(
                f"{str(folder)!r} holds {name!r}, which is no part of an earlier build; "
                "build into a new or an empty folder"
            )
    return entries


def _move(moves: list[tuple[Path, Path]]) -> None:
    """Make all of the moves, or none."""
    done = []
    try:
        for source, to in moves:
            done.append((source, to))
            source.rename(to)
    except BaseException:
        for source, to in reversed(done):
            if not source.exists():
                to.rename(source)
        raise


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives the path of a draft, whose files become the folder's if no exception is raised."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{str(folder)!r} exists, and is not a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _earlier_build(folder)
        with ExitStack() as stack:
            private = scratch(folder, stack)
            yield (draft := private / "new")
            moves = [(x, private / f"old {x.name}") for x in _earlier_build(folder)]
            _move(moves + [(x, folder / x.name) for x in draft.iterdir()])
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise
