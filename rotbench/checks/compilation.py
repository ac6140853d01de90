"""Do the Triton kernels compile for real GPUs? This needs none."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from rotbench.boxes.families import family
from rotbench.checks import assignment, fused, geometry, no_gpu
from rotbench.checks.abilities import for_boxes
from rotbench.checks.evaluate import differentiate, raised_at
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Settings, Topic
from rotbench.losses.under_test import LossUnderTest
from rotloss.gpu import calls, offline


def recorded_calls(work: Callable[[], object]) -> list[calls.Call]:
    """The launches that `work` asks for, none of which is made."""
    with calls.recording() as recorded:
        work()
    return recorded


def _compile(label: str, work: Callable[[], object], targets: Iterable[str]) -> Check:
    """Whatever `work` launches, through rotloss or by itself."""
    check, used = Check(label, Topic.COMPILE), []
    for target in targets:
        try:
            with no_gpu.compiling_launches(target) as compiled:
                ours = recorded_calls(work)
            compiled += [offline.compile_call(call, target) for call in ours]
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).strip()[-600:]}"
            if check.failures and check.failures[-1].got == reason:
                check.failures[-1].subject += f", {target}"
            else:
                check.failures.append(
                    Finding(Kind.DOES_NOT_COMPILE, subject=target, got=reason, where=raised_at(error))
                )
            continue
        if not compiled:
            check.skipped = "it launches no Triton kernel"
        elif target == "sm_90":
            single = [x for x in compiled if "*fp64" not in str(next(iter(x.src.signature.values())))]
            used = list(map(offline.resources, single))
    if used:
        registers, spilled = map(max, zip(*used, strict=True))
        check.detail = f"{registers} registers" + f", {spilled} B spilled" * bool(spilled)
    return check


def check_compiles(loss: LossUnderTest, settings: Settings, whole_call: bool = True) -> Check:
    def ours() -> None:
        box = torch.ones(64, 5)
        pred = box.clone().requires_grad_()
        loss.on_backend(pred, box, anchor=box, weight=box[:, 0].clone(), backend="triton")
        if whole_call:
            loss(pred.double(), box.double(), backend="triton")

    def theirs() -> None:
        pred, target = map(torch.from_numpy, family("ordinary", 100, dtype="float32"))
        on_boxes = for_boxes(loss, "cpu")
        differentiate(lambda boxes: on_boxes(boxes, target), pred)

    # Compiling is the slowest check, and another setting of a loss differs only in its arithmetic.
    targets = settings.gpu_targets if whole_call else ("sm_90",)
    check = _compile(loss.label, ours if loss.has_backends else theirs, targets)
    for failure in check.failures if loss.original else ():
        failure.blame = fused.OURS
    return check


def check_geometry_compiles(row: str, settings: Settings) -> Check:
    work = assignment.launch_all if row == assignment.ROW else partial(geometry.launch_all, row)
    return _compile(row, work, settings.gpu_targets)
