"""Check that Triton kernels compile for real GPUs. This needs no GPU."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from rotbench.boxes.families import family
from rotbench.checks import geometry, no_gpu, operations
from rotbench.checks.evaluate import raised_at
from rotbench.checks.findings import Finding, Kind
from rotbench.checks.records import Check, Settings, Topic
from rotbench.losses.adapting import adapt
from rotbench.losses.calling import differentiate
from rotbench.losses.loss import Loss
from rotloss.gpu import calls, offline


def recorded_calls(work: Callable[[], object]) -> list[calls.Call]:
    """Return the launches that `work` asks for, without making them."""
    with calls.recording() as recorded:
        work()
    return recorded


def _compile(label: str, work: Callable[[], object], targets: Iterable[str]) -> Check:
    """Compile every kernel that `work` launches, through rotloss or by itself."""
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
        check.detail = f"{registers} registers, {spilled} B spilled" if spilled else f"{registers} registers"
    return check


def check_compiles(loss: Loss, settings: Settings, brief: bool = False) -> Check:
    def library_calls() -> None:
        box = torch.ones(64, 5)
        loss(
            box.clone().requires_grad_(),
            box,
            box,
            weight=box[:, 0].clone(),
            reduction="mean",
            backend="triton",
        )
        if not brief:
            loss(box.double().requires_grad_(), box.double(), backend="triton")

    def own_call() -> None:
        pred, target = map(torch.from_numpy, family("ordinary", 100, dtype="float32"))
        adapted = adapt(loss, "cpu")  # its kernels run only within `_compile`
        differentiate(lambda boxes: adapted(boxes, target), pred)

    # Compiling is the slowest check, and another setting of a loss differs only in its arithmetic.
    targets = ("sm_90",) if brief else settings.gpu_targets
    check = _compile(loss.label, library_calls if loss.has_kernels else own_call, targets)
    for failure in check.failures:
        failure.blame = loss.kernel_blame
    return check


def check_geometry_compiles(row: str, settings: Settings) -> Check:
    work = operations.launch_assignment if row == operations.ASSIGNMENT else partial(geometry.launch_all, row)
    return _compile(row, work, settings.gpu_targets)
