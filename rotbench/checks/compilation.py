"""Do the Triton kernels compile for real GPUs? This needs none."""

from collections.abc import Callable

import torch

import rotloss
from rotbench.checks.geometry import NAME
from rotbench.checks.records import Check, Failure
from rotbench.losses.under_test import LossUnderTest
from rotloss.gpu import calls, offline


def recorded_calls(work: Callable[[], object]) -> list[calls.Call]:
    """The launches that `work` asks for, none of which is made."""
    with calls.recording() as recorded:
        work()
    return recorded


def _compile(label: str, work: Callable[[], object]) -> Check:
    check, registers, spilled = Check(label, "compile"), 0, 0
    for target in offline.TARGETS:
        try:
            for call in recorded_calls(work):
                compiled = offline.compile_call(call, target)
                if target == "sm_90" and call.arguments[0][0].dtype is torch.float32:
                    used = offline.resources(compiled)
                    registers, spilled = max(registers, used.registers), max(spilled, used.spilled_bytes)
        except Exception as error:
            check.failures.append(
                Failure(f"it does not compile for {target}", "a kernel", str(error).strip()[-600:])
            )
    check.detail = f"{registers} regs" + f", {spilled} B spilled" * bool(spilled)
    return check


def check_compiles(loss: LossUnderTest, whole_call: bool = True) -> Check:
    def work() -> None:
        box = torch.ones(64, 5)
        pred = box.clone().requires_grad_()
        loss.function(pred, box, anchor=box, weight=box[:, 0].clone(), backend="triton", **loss.parameters)
        if whole_call:
            loss(pred.double(), box.double(), backend="triton")

    return _compile(loss.label, work)


def check_geometry_compiles() -> Check:
    def work() -> None:
        for dtype in (torch.float32, torch.float64):
            rotloss.pairwise_skew_iou(
                torch.ones(64, 5, dtype=dtype), torch.ones(64, 5, dtype=dtype), backend="triton"
            )
        rotloss.order_corners(torch.ones(64, 8), backend="triton")

    return _compile(NAME, work)
