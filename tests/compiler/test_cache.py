"""The disk cache, and what happens where a machine lacks something."""

import os
import stat

import pytest
import torch

import onnx_fx
from onnx_fx.compiler.routes import Route
from onnx_fx.engine.staging import program
from onnx_fx.library import cache, toolchain
from tests.support.arrays import Draw
from tests.support.loops import taking
from tests.support.models import with_weights


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache._temporary.cache_clear()
    return tmp_path / "onnx_fx"


@torch.no_grad()
def check(route=Route.KERNEL):
    """A model that is loaded afresh knows only what the disk has."""
    text = "g (float[n, 8] x) => (float[n, 4] y) { z = MatMul(x, w)  y = Elu(z) }"
    module, x = onnx_fx.load(with_weights(text, w=Draw().floats(8, 4))), torch.randn(3, 8)
    with taking(route):
        torch.testing.assert_close(torch.compile(module)(x), module(x))


def test_a_hit_needs_no_staging_and_no_compiler(folder, monkeypatch):
    check()
    assert list(folder.glob("*.so"))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(program, "trace", None)
    check()


@pytest.mark.parametrize("suffix", [".so", ".program", ".sha256"])
def test_a_damaged_file_is_made_again(folder, suffix):
    check()
    for path in folder.glob(f"*{suffix}"):
        half = path.read_bytes()[: path.stat().st_size // 2]
        path.unlink()  # this process has the library mapped
        path.write_bytes(half)
    check()
    assert all(cache.find(path.stem) for path in folder.glob("*.sha256"))


def test_the_files_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 8000)
    for number in range(30):
        os.utime(cache.made(str(number), lambda path: path.write_bytes(bytes(1000))), (number,) * 2)
        assert cache.find("0")
    kept = [number for number in range(30) if cache.find(str(number))]
    assert 0 in kept and 29 in kept and len(kept) <= 9


def test_inductors_folder_counts_only_if_the_user_chose_it(folder, tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    for chosen, expected in (default_cache_dir(), folder), (tmp_path / "a", tmp_path / "a/onnx_fx"):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(chosen))
        assert cache.made("name", lambda path: path.write_bytes(b"")).parent == expected


def test_kernels_run_without_a_writable_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    check()


@pytest.mark.usefixtures("two_threads")
def test_kernels_run_without_openmp(tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    script.chmod(stat.S_IRWXU)
    monkeypatch.setenv("CC", str(script))
    check()


def test_without_a_compiler_there_is_one_warning(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.delenv("ONNX_FX_STRICT")
    toolchain._report_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="name one in CC") as caught:
        check(Route.AS_WRITTEN)
        check(Route.AS_WRITTEN)
    assert len([x for x in caught if x.category is RuntimeWarning]) == 1
