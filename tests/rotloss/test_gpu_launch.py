"""Compiling, caching and launching Triton kernels, with a stand-in for the GPU where one is needed."""

import re
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch
from torch.testing import assert_close

import rotloss
from tests.support import pairs

triton = pytest.importorskip("triton")

from rotloss.gpu import binding, calls, elementwise, nms, offline, pairwise, search  # noqa: E402
from rotloss.gpu.kernels.blocks import empty_kernel  # noqa: E402


def launch(call, device):
    call.kernel[(call.programs,)](*call.arguments, num_warps=call.warps)


@pytest.fixture
def compiler(monkeypatch):
    """A mock of Triton's compiler. Kernels that it returns accept CPU tensors and do nothing."""
    gpu = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    monkeypatch.setattr(binding, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(binding, "compile_checked", MagicMock())
    monkeypatch.setattr(calls, "run", launch)
    for module in (elementwise, pairwise, search, nms):
        for name in [name for name in vars(module) if name.startswith("_bind")]:
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    return binding.compile_checked


def layouts():
    """Yield boxes with every size, stride and alignment for which Triton would compile another kernel."""
    for count in (1, 16, 37):
        yield torch.ones(count, 5)
        yield torch.ones(count + 1, 5)[1:]
        yield torch.ones(count, 16)[:, 3:8]
        yield torch.ones(5, count).T
        yield torch.ones(1, 1).expand(count, 5)


def avg_factors():
    dtypes = (torch.int64, torch.int32, torch.bool, torch.float16, torch.float32, torch.float64)
    return [1, 2.5, *(torch.tensor([9, 3]).to(dtype)[1] for dtype in dtypes)]


def test_a_loss_is_compiled_once(compiler):
    for boxes in layouts():
        for avg_factor in (None, *avg_factors()):
            rotloss.kld_loss(boxes, boxes, weight=boxes[:, 0], avg_factor=avg_factor, backend="triton")
    assert compiler.call_count == 1
    rotloss.kld_loss(boxes.half(), boxes, weight=boxes[:, 0], backend="triton")
    assert compiler.call_count == 2


@pytest.mark.parametrize(
    ("operation", "kernels"),
    [
        (lambda boxes: rotloss.pairwise_skew_iou(boxes, boxes, backend="triton"), 1),
        (lambda boxes: rotloss.nms(boxes, boxes[:, 0], 0.5, backend="triton"), 2),
        (lambda boxes: rotloss.assignment.overlapping_pairs(boxes, boxes, backend="triton"), 2),
    ],
)
def test_geometry_is_compiled_once(operation, kernels, compiler):
    for boxes in layouts():
        operation(boxes)
    assert compiler.call_count == kernels


@pytest.mark.parametrize("avg_factor", avg_factors(), ids=str)
def test_every_type_of_avg_factor_divides(avg_factor, on):
    pred, target = pairs(9, device=on.device)
    given = avg_factor.to(on.device) if torch.is_tensor(avg_factor) else avg_factor
    for weight in (None, pred.new_ones(9)):
        got = on.loss("l1")(pred, target, weight=weight, avg_factor=given)
        expected = on.loss("l1")(pred, target, reduction="none").sum() / float(avg_factor)
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got, pred), torch.autograd.grad(expected, pred))


def test_a_stride_past_32_bits_is_not_truncated():
    boxes = torch.empty_strided((2, 5), (2**31, 1), device="meta")
    assert calls.matrix(boxes)[1:] == (5, 1)


def test_a_count_past_32_bits_is_refused():
    boxes = torch.ones(1, 5)
    with pytest.raises(ValueError, match="at most 2,147,483,647 boxes"):
        rotloss.pairwise_skew_iou(boxes, boxes.expand(2**31, 5), backend="triton")


def test_a_failed_launch_is_not_repeated_and_keeps_the_kernel(compiler):
    boxes = torch.ones(4, 5)
    compiler.return_value.run.side_effect = [RuntimeError("out of memory"), None]
    with pytest.raises(RuntimeError, match="out of memory"):
        rotloss.l1_loss(boxes, boxes, backend="triton")
    rotloss.l1_loss(boxes, boxes, backend="triton")
    assert (compiler.call_count, compiler.return_value.run.call_count) == (1, 2)


def test_a_profiler_sees_the_launch(compiler, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    rotloss.l1_loss(torch.ones(4, 5), torch.ones(4, 5), backend="triton")
    compiler.return_value[1, 1, 1].assert_called_once()  # Triton's own launch, which calls the hooks


def test_a_pairwise_kernel_has_few_loads_and_stores():
    """Each one adds about a tenth of a second to compiling the kernel for quadrilaterals."""
    with calls.recording() as recorded:
        rotloss.pairwise_skew_iou(torch.ones(4, 5), torch.ones(4, 5), backend="triton")
    code = offline.compile_call(recorded[0], "sm_90").asm
    assert len(re.findall(r"tt\.(load|store) ", code["ttir"])) == 4
    assert code["ptx"].count("ld.global") == 10  # the loops have been unrolled after all


# Triton's finaliser fails on a kernel whose damaged metadata could not be read.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
class TestTheDiskCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        return tmp_path

    def compile(self, warps=1):
        call = calls.Call(binding.BoundKernel(empty_kernel, "float32", 32), 1, (), warps)
        return offline.compile_call(call, "sm_90")

    @pytest.mark.parametrize("pattern", ["empty_kernel.json", "__grp__*", "*.cubin", "*.sha256"])
    @pytest.mark.parametrize(
        "damage",
        [lambda data: data[:9], lambda data: data[:20] + bytes(len(data) - 20)],
        ids=["cut", "zeros"],
    )
    def test_a_damaged_file_is_replaced(self, pattern, damage, folder):
        expected, (path,) = self.compile(), folder.rglob(pattern)
        path.write_bytes(damaged := damage(path.read_bytes()))
        assert offline.resources(self.compile()) == offline.resources(expected)
        self.compile()
        assert path.read_bytes() != damaged

    def test_a_read_only_cache_is_used_and_may_lack_a_kernel(self, folder, monkeypatch):
        self.compile()
        manager = triton.runtime.cache.FileCacheManager
        put, written = manager.put, Mock()

        def put_elsewhere(entry, *arguments, **keywords):
            written()
            if entry.cache_dir.startswith(str(folder)):
                raise PermissionError
            return put(entry, *arguments, **keywords)

        monkeypatch.setattr(manager, "put", put_elsewhere)
        self.compile()
        written.assert_not_called()
        assert self.compile(warps=2).metadata.num_warps == 2

    def test_another_fault_leaves_the_cache_alone(self, folder):
        self.compile()
        files = set(folder.rglob("*"))

        def load():
            self.compile()
            raise RuntimeError("out of memory")

        with pytest.raises(RuntimeError, match="out of memory"):
            binding.despite_a_damaged_cache(load)
        assert set(folder.rglob("*")) == files
