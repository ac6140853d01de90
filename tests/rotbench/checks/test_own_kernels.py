"""A user's kernels, written in Triton or made by `rotloss.fuse`, against their own references."""

import pytest
import torch

import rotbench
import rotloss
import rotref
from rotbench.checks.findings import Kind
from rotbench.checks.kernels import check_kernel
from rotbench.checks.records import Settings
from rotbench.errors import InputError
from rotbench.losses.loss import FusedLoss
from rotbench.losses.objects import reachable
from rotbench.losses.under_test import resolve

KERNEL = """
import numpy as np, torch, triton, triton.language as tl
from triton.language.extra import libdevice
DEVICE = triton.runtime.driver.active.get_active_torch_device()

@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=[])
@triton.jit
def kernel(gap, value, gradient, count, share, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, turn = tl.load(gap + 5 * rows, rows < count), tl.load(gap + 5 * rows + 4, rows < count)
    if FAULT:
        x = x * (lambda: 1.0)()  # Python that only the interpreter takes
    tl.store(value + rows, libdevice.log1p(x * x) + share * turn * turn, rows < count)
    tl.store(gradient + 5 * rows, 2 * x / (1 + x * x), rows < count)
    tl.store(gradient + 5 * rows + 4, 2 * share * turn, rows < count)

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gap, share, fault):
        value, ctx.gradient = gap.new_empty(len(gap)), torch.zeros_like(gap)
        grid = lambda meta: (triton.cdiv(len(gap), meta["BLOCK"]),)
        kernel[grid](gap, value, ctx.gradient, len(gap), share, fault)
        return value

    @staticmethod
    def backward(ctx, upstream):
        return ctx.gradient * upstream[:, None], None, None

def loss(pred, target, share=1.0, fault=False):
    return Fused.apply(pred - target, share, fault)

def reference(pred, target):
    return np.log1p((pred - target)[:, 0] ** 2) + (pred - target)[:, 4] ** 2
"""


# The access that loses its mask, and the tensor that it then overruns.
UNMASKED = {
    "load": ("tl.load(gap + 5 * rows, rows < count)", "gap"),
    "store": ("share * turn, rows < count)", "gradient"),
}


@pytest.fixture(scope="module")
def triton_checks(tmp_path_factory):
    """The checks of four kernels, by name. One run serves them all, since it starts two processes."""
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("kernels")
    (path := folder / "kernel.py").write_text(KERNEL)
    specs = {"right": f"{path}:loss", "wrong": f"{path}:loss:share=0.5,fault=true"}
    for action, (masked, _) in UNMASKED.items():
        unmasked = folder / f"unmasked_{action}.py"
        unmasked.write_text(KERNEL.replace(masked, masked.replace(", rows < count", "")))
        specs[action] = f"{unmasked}:loss"
    losses = [f"{name}={spec}" for name, spec in specs.items()]
    report = rotbench.verify(*losses, like=f"{path}:reference", backend="triton", pairs=10)
    return {name: [check for check in report.checks if check.loss == name] for name in specs}


def test_a_triton_kernel_is_interpreted_and_compiled_with_no_gpu(triton_checks):
    assert {check.name.split()[0] for check in triton_checks["wrong"] if check.failures} == {
        "like",
        "compile",
    }
    assert [check.status for check in triton_checks["right"]] == ["pass"] * 7


@pytest.mark.parametrize("action", UNMASKED)
def test_an_unmasked_access_is_reported_with_its_line(action, triton_checks):
    masked, tensor = UNMASKED[action]
    (check,) = (check for check in triton_checks[action] if check.failures)
    (failure,) = check.failures
    line = KERNEL[: KERNEL.index(masked)].count("\n") + 1
    assert (failure.kind, failure.subject) == (Kind.OUT_OF_BOUNDS, action)
    assert f"unmasked_{action}.py:{line}: " in failure.where
    assert f"past the end of {tensor}" in failure.got


def relative(pred, target, anchor=None, alpha=1.0):
    unit = (target if anchor is None else anchor)[:, 2:4].abs().sum(1, keepdim=True).clamp(min=1e-9)
    return ((pred - target)[:, :4] / unit).square().sum(1) + alpha * (pred - target)[:, 4].sin().square()


fused_loss = rotloss.fuse(relative)


def test_a_fused_loss_is_held_against_its_function_on_every_backend():
    pytest.importorskip("triton")
    report = rotbench.verify(f"{__name__}:fused_loss:alpha=3", pairs=10)
    assert report, str(report)
    passed = {check.name for check in report.checks if check.status == "pass"}
    assert {"cpu float32", "cpu float64", "triton float32", "triton float64", "compile", "gradient"} <= passed


def cancelling(pred, target):
    return (pred * pred - 2 * pred * target + target * target).sum(1).sqrt()


def determinant(pred, target):
    cos, sin, w, h = pred[:, 4].cos(), pred[:, 4].sin(), pred[:, 2] ** 2, pred[:, 3] ** 2
    det = (w * cos**2 + h * sin**2) * (w * sin**2 + h * cos**2) - ((w - h) * cos * sin) ** 2
    return (det / (target[:, 2:4].prod(1) ** 2 + 1e-20)).log().abs().clamp(1e-7, 100).sqrt()


@pytest.mark.parametrize("function", [cancelling, determinant])
def test_the_functions_own_faults_are_not_blamed_on_its_kernel(function):
    report = rotbench.verify(rotloss.fuse(function), pairs=200, backend="cpu")
    assert {check.name for check in report.failed} == {"finite", "float32 against float64"}
    assert {failure.blame for check in report.failed for failure in check.failures} == {
        FusedLoss.function_blame
    }


def logarithm(pred, target):
    return (pred[:, 2] - target[:, 2]).log()


@pytest.mark.parametrize(
    ("function", "miscompiled", "finding"),
    [
        (relative, lambda p, t, anchor=None: relative(p, t, anchor, 1.01), "wrong value"),
        (relative, lambda p, t, anchor=None: relative(p, t), "wrong value"),
        (logarithm, lambda p, t: (p[:, 2] - t[:, 2]).abs().log(), "the function returns NaN"),
    ],
)
def test_a_kernel_that_differs_from_its_function_is_our_fault(function, miscompiled, finding):
    loss = rotloss.fuse(miscompiled)
    loss.__wrapped__ = function
    checks = [x for x in rotbench.verify(loss, pairs=10, backend="cpu").failed if x.name.startswith("cpu")]
    assert [(finding in x.failures[0].what, x.failures[0].blame) for x in checks] == [
        (True, FusedLoss.kernel_blame)
    ] * 2


def test_the_search_for_a_users_state_leaves_out_traces_and_kernels():
    loss = rotloss.fuse(relative)
    before = len(reachable(loss))
    loss(torch.ones(3, 5), torch.ones(3, 5), alpha=2.0)
    assert relative in [thing for thing in reachable(loss) if callable(thing)]
    assert len(reachable(loss)) == before


def test_triton_needs_a_loss_that_another_process_can_import():
    pytest.importorskip("triton")
    with pytest.raises(InputError, match="top level"):
        rotbench.verify(rotloss.fuse(lambda p, t: (p - t).abs().sum(1)), backend="triton")


class Weighted(torch.nn.Module):
    gamma = 1.0

    def forward(self, pred, target, weight=None):
        values = self.gamma * (pred - target).square().sum(1)
        return values if weight is None else values * weight


fused_module = rotloss.fuse(Weighted())


def test_a_parameter_sets_an_attribute_of_a_fused_module():
    pred, target = torch.ones(1, 5), torch.zeros(1, 5)
    assert resolve(f"{__name__}:fused_module:gamma=0.5")(pred, target) == 2.5
    assert fused_module(pred, target) == 5


def test_weights_that_a_fused_function_applies_are_its_own_responsibility():
    report = rotbench.verify(fused_module, pairs=4, backend="cpu")
    assert [x.blame for check in report.failed if check.name == "weights" for x in check.failures] == [
        FusedLoss.function_blame
    ]
    assert not [check for check in report.failed if check.name.startswith("cpu")]


def test_a_wrong_gradient_of_the_target_is_found(monkeypatch):
    monkeypatch.setattr(
        rotref, "l1_loss", lambda p, t, f=rotref.l1_loss, **k: f(p, t + (t - t.detach()), **k)
    )
    (failure, *_) = check_kernel(resolve("l1"), "cpu", "float64", Settings(pairs=4)).failures
    assert failure.hint == "This is the gradient of the target."
