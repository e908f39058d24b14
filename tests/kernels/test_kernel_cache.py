"""A compiled kernel whose cached files are damaged is compiled again."""

import importlib.util
import sys
from itertools import product

import numba
import pytest
import torch

from ling_edge.kernels.cpu.execution.program import run_alone
from tests.support.backends import make_backend

SOURCE = """
from ling_edge.kernels.cpu.codegen.compilation import kernel

@kernel("f4[:]")
def count(task, out):
    out[task] = task + 1
"""
DAMAGE = {
    "empty": lambda content: b"",
    "half written": lambda content: content[: len(content) // 2],
    "half zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "one bit": lambda content: content[:60] + bytes([content[60] ^ 1]) + content[61:],
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns a function that imports a kernel afresh and runs it, and gives the identity of its cached code."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    path = tmp_path / "counting.py"
    path.write_text(SOURCE)

    def run():
        spec = importlib.util.spec_from_file_location("counting", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "counting", module)
        spec.loader.exec_module(module)
        out = torch.zeros(3)
        run_alone(module.count(3, out))
        assert out.tolist() == [1, 2, 3]
        return [file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")]

    return run


@pytest.mark.parametrize("suffix", [".nbc", ".nbi"])
def test_numba_compiles_a_damaged_kernel_again_and_once_only(start, tmp_path, suffix):
    cached = start()
    assert start() == cached
    for damage in DAMAGE.values():
        (file,) = tmp_path.rglob(f"*{suffix}")
        file.write_bytes(damage(file.read_bytes()))
        mended = start()
        assert mended != cached
        cached = start()
        assert cached == mended


def test_triton_finds_no_kernel_of_which_any_file_is_damaged(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from triton.runtime.cache import get_cache_manager

    make_backend("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cache = get_cache_manager("abcd")
    for name, damage in product(("kernel.cubin", "kernel.json", "__grp__kernel.json"), DAMAGE.values()):
        files = {each: cache.put(bytes(range(256)), each) for each in ("kernel.cubin", "kernel.json")}
        cache.put_group("kernel.json", files)
        assert cache.get_group("kernel.json") == files
        (file,) = tmp_path.rglob(name)
        file.write_bytes(damage(file.read_bytes()))
        assert cache.get_group("kernel.json") is None
        assert cache.get_file(name) is None
