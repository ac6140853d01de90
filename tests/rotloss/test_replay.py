"""Replaying Triton's front end makes the interpreter faster, and must not change any result."""

import pytest

from tests.support import python

COMPARISON = """
import torch, triton, triton.language as tl
import rotloss
from rotloss.gpu.interpreter import accelerate
from tests.support import pairs

@triton.jit
def promotions(floats, integers, out):
    at = tl.arange(0, 4)
    x, n = tl.load(floats + at), tl.load(integers + at)
    results = (
        x * x, x * (x + 1), x * 0.0, x * -0.0, n * 2, n * 2.5, n / 2, n // -2, n % 3, n >> 1, -n, 1 - x,
        x.to(tl.float16) + 0.1, x.to(tl.float64) + 0.1, x.to(tl.int32), x.to(tl.int32, bitcast=True),
        tl.where(n > 0, x, 1), tl.where(y=x, x=1, condition=n > 0), tl.sum(x[:, None] * n, 1),
    )
    for i in tl.static_range(len(results)):
        tl.store(out + 4 * i + at, results[i])

def results():
    out = torch.zeros(19, 4, dtype=torch.float64)
    promotions[(1,)](torch.tensor([0.3, -1.7, 0.0, 9.1]), torch.tensor([3, -5, 0, 8], dtype=torch.int32), out)
    yield out
    for dtype, loss in ((torch.float32, rotloss.eel_loss), (torch.float64, rotloss.skew_iou_loss)):
        pred, target = pairs(9, dtype)
        value = loss(pred, target, weight=torch.arange(9), backend="triton")
        yield from (value.detach(), *torch.autograd.grad(value, pred))
    yield rotloss.nms(torch.cat([pred.detach(), target]), torch.arange(18.0), 0.3, backend="triton")

expected = [result.numpy().tobytes() for result in results()]
accelerate()
for _ in ("recording", "replaying"):
    assert [result.numpy().tobytes() for result in results()] == expected
"""


def test_results_are_identical(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "compare.py").write_text(COMPARISON)  # Triton reads a kernel's source from its file
    finished = python(script, TRITON_INTERPRET="1")
    assert finished.returncode == 0, finished.stderr
