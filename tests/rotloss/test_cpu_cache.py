"""The disk cache of the CPU kernels, for each kind of kernel."""

import os
import stat
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
from torch.testing import assert_close

import rotloss
from rotloss.cpu import cache as disk_cache
from rotloss.cpu import elementwise, machine, nms, pairwise, search
from tests.pairs import nearby_pairs
from tests.support import python

A, B = nearby_pairs(40)
CALLS = {
    "loss": lambda: rotloss.l1_loss(A, B),
    "matrix": lambda: rotloss.pairwise_skew_iou(A, B),
    "nms": lambda: rotloss.nms(A, B[:, 0], 0.1),
    "search": lambda: tuple(rotloss.assignment.overlapping_pairs(A, B)),
}
DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeros": lambda content: content[:200] + bytes(1024) + content[1224:],
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


@pytest.fixture
def first_call(tmp_path, monkeypatch):
    """A function that makes a call as a new process would, and also returns how many kernels it compiled."""
    monkeypatch.setenv("ROTLOSS_CACHE_DIR", str(tmp_path))
    compile_module = machine._object_code

    def call(name):
        monkeypatch.setattr(machine, "_addresses", {})
        monkeypatch.setattr(machine, "_object_code", compiler := Mock(wraps=compile_module))
        for launcher in (elementwise, pairwise, nms, search):
            monkeypatch.setattr(launcher, "_compiled", cache(launcher._compiled.__wrapped__))
        return CALLS[name](), compiler.call_count

    return call


def forbid_writing(monkeypatch, folder):
    """File permissions would not stop root."""
    write_bytes = Path.write_bytes

    def guarded(path, content):
        if path.parent == folder:
            raise OSError("Read-only file system")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", guarded)


@pytest.mark.parametrize("name", CALLS)
def test_a_filled_cache_is_used_when_it_is_read_only(name, first_call, tmp_path, monkeypatch):
    expected, compiled = first_call(name)
    assert compiled > 0
    forbid_writing(monkeypatch, tmp_path)
    assert_close(first_call(name), (expected, 0))


@pytest.mark.parametrize(("name", "damage"), [*(("loss", x) for x in DAMAGE), *((x, "zeros") for x in CALLS)])
def test_a_damaged_file_is_replaced(name, damage, first_call, tmp_path):
    expected, compiled = first_call(name)
    for path in tmp_path.iterdir():
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_close(first_call(name), (expected, compiled))
    assert_close(first_call(name), (expected, 0))


def test_another_kernels_file_is_rejected(first_call, tmp_path):
    first_call("matrix")
    (other,) = tmp_path.iterdir()
    expected, _ = first_call("loss")
    (own,) = set(tmp_path.iterdir()) - {other}
    other.replace(own)
    assert_close(first_call("loss"), (expected, 1))


def test_another_processor_does_not_use_the_same_file(first_call, monkeypatch):
    first_call("loss")
    monkeypatch.setattr(machine, "FEATURES", machine.FEATURES + ",+another")
    assert first_call("loss")[1] == 1


def test_kernels_run_when_nothing_can_be_cached(first_call, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ROTLOSS_CACHE_DIR", str(tmp_path / "file"))
    assert_close(first_call("loss"), (CALLS["loss"](), 1))


def test_a_read_only_package_falls_back_on_the_users_cache(tmp_path, monkeypatch):
    for name in ("ROTLOSS_CACHE_DIR", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forbid_writing(monkeypatch, disk_cache.folders()[0])
    disk_cache.write("example", b"code")
    assert disk_cache.read("example") == b"code"
    assert [path.name for path in (tmp_path / "rotloss").iterdir()] == ["example.kernel"]


def test_either_variable_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("ROTLOSS_CACHE_DIR", raising=False)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "old"))
    assert disk_cache.folders() == [tmp_path / "old" / "rotloss"]
    monkeypatch.setenv("ROTLOSS_CACHE_DIR", str(tmp_path / "new"))
    assert disk_cache.folders() == [tmp_path / "new"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_other_users_can_read_the_cache(first_call, tmp_path):
    previous = os.umask(0o022)
    try:
        first_call("loss")
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o644]


LATER_PROCESS = """
from rotloss.cpu import machine
from tests.rotloss.test_cpu_cache import CALLS

machine._object_code = None
for call in CALLS.values():
    call()
"""


def test_a_later_process_compiles_nothing(first_call, tmp_path):
    for name in CALLS:
        first_call(name)
    done = python("-c", LATER_PROCESS, ROTLOSS_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
