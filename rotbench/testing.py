"""Check and time a loss from your own test suite."""

from collections.abc import Callable
from typing import Any

import torch

from rotbench.checks.report import Report
from rotbench.checks.run import verify
from rotbench.errors import InputError, unknown
from rotbench.losses.under_test import resolve
from rotbench.timing.cases import CALLS, MOST_ROWS, Case, make_cases
from rotbench.timing.clock import keep_freed_memory
from rotbench.timing.measure import Setup, Trial
from rotbench.timing.saved import benchmark_name


def assert_loss(loss: str | Callable[..., Any], **options: Any) -> Report:
    """Check a loss as `rotbench verify` does, and fail the test if a check fails.

    Args:
        loss: A function, a module, or anything that `--loss` takes.
        **options: The keyword arguments of `rotbench.verify`.

    Returns:
        The report, if every check passes.

    Raises:
        AssertionError: If a check fails. Its message is the whole report.

    Examples:
        >>> def squared_error(pred, target):
        ...     return (pred - target).square().sum(1)
        >>> report = assert_loss(squared_error, pairs=20)
    """
    __tracebackhide__ = True  # pytest then points at the caller
    report = verify(loss, **options)
    if not report:
        raise AssertionError(str(report))
    return report


def benchmark_loss(
    benchmark: Any,
    loss: str | Callable[..., Any],
    batch: int = 16_384,
    *,
    call: str = "gradient",
    device: str = "cpu",
    seed: int = 0,
) -> None:
    """Check a loss's result, and then time it with pytest-benchmark as `rotbench speed` would call it.

    The benchmark gets the name that `rotbench speed --json` gives to the same case, so
    `--benchmark-compare` works with that command's files as well as with pytest's own.

    Args:
        benchmark: pytest-benchmark's fixture.
        loss: A function, a module, or anything that `--loss` takes, such as `"kld"`,
            `"losses.py:my_loss"` or `"NAME=losses.py:my_loss"`.
        batch: Number of pairs of boxes per call.
        call: How the loss is called, as in `rotbench speed --call`. By default, the mean and its gradient.
        device: `"cpu"`, or a CUDA device. Each call then waits for the GPU to finish.
        seed: Seed for the boxes.

    Raises:
        AssertionError: If the result is wrong or not finite, or if the loss overwrites its inputs.

    Examples:
        >>> def test_speed(benchmark):
        ...     benchmark_loss(benchmark, "kld", batch=512)
    """
    __tracebackhide__ = True
    if call not in CALLS:
        raise unknown("call", call, CALLS)
    if not 1 <= batch <= MOST_ROWS:
        raise InputError(f"batch must be from 1 to {MOST_ROWS:,}, not {batch}")
    resolved = resolve(loss)
    if resolved.has_reference:
        (case,) = make_cases([resolved.spec], [call], [batch], [resolved.tsize or 50])
    else:  # a function that no other process can import has only its name
        case = Case(resolved.spec or resolved.label, call, batch, None, resolved.display_name)
    trial = Trial(case, Setup(device, seed=seed), loss=resolved)
    if problem := trial.problem():
        raise AssertionError(f"{case.label} is not timed, because {problem}")
    work = trial.work(trial.inputs())
    keep_freed_memory()

    benchmark.name = benchmark_name(case)
    if resolved.spec:  # otherwise only the test's own name is unique
        benchmark.fullname = benchmark.name
    benchmark.group = benchmark.group or case.name
    benchmark.extra_info.update(case._asdict())

    def work_and_wait() -> None:
        work()
        torch.cuda.synchronize(device)

    benchmark(work if device == "cpu" else work_and_wait)
