"""The state that all code in a process shares, and that a loss therefore must not change."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

GENERATORS = "a global random generator"


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Setting:
    return _Setting(lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def _matmul_precisions() -> tuple[str, str]:
    """Return the precision on the GPU and on the CPU."""
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision


def _set_matmul_precisions(precisions: tuple[str, str]) -> None:
    backends: Any = torch.backends
    gpu, cpu = precisions
    # PyTorch also keeps one setting for both, and raises an error if that contradicts the other two.
    torch.set_float32_matmul_precision("medium" if cpu == "bf16" else "high" if gpu == "tf32" else "highest")
    backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision = gpu, cpu


_SETTINGS = {
    "the default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "the number of threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    "whether gradients are enabled": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly detection": _Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "the use of deterministic algorithms": _Setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    ),
    "the precision of matrix products": _Setting(_matmul_precisions, _set_matmul_precisions),
    "torch.backends.cudnn.benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "torch.backends.cudnn.deterministic": _attribute(torch.backends.cudnn, "deterministic"),
    "torch.backends.cudnn.enabled": _attribute(torch.backends.cudnn, "enabled"),
}
NAMES = (GENERATORS, *_SETTINGS)


def advance_generators(device: str) -> None:
    """Draw a number from each. Otherwise reseeding with the same seed as before would go unnoticed."""
    random.random()
    np.random.random()
    torch.rand(1)
    torch.rand(1, device=device)


class _Settings:
    """A snapshot of PyTorch's global settings."""

    def __init__(self) -> None:
        self._values = {name: setting.read() for name, setting in _SETTINGS.items()}

    def changes(self) -> list[str]:
        return [name for name, value in self._values.items() if _SETTINGS[name].read() != value]

    def restore(self) -> None:
        for name in self.changes():
            _SETTINGS[name].write(self._values[name])


@contextmanager
def settings_restored() -> Iterator[None]:
    """Restore the global settings after the block.

    Otherwise the same change by the next loss would go unnoticed.
    """
    settings = _Settings()
    try:
        yield
    finally:
        settings.restore()


class ProcessState:
    """A snapshot of PyTorch's settings and of the global random generators."""

    def __init__(self, device: str) -> None:
        self._device, self.settings = device, _Settings()
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = torch.get_rng_state()
        self._cuda = None if device == "cpu" else torch.cuda.get_rng_state(device)

    def _generators(self) -> tuple[Any, ...]:
        _, key, *position = self._numpy
        tensors = [state.numpy().tobytes() for state in (self._torch, self._cuda) if state is not None]
        return self._python, np.asarray(key).tobytes(), position, tensors

    def changes(self) -> list[str]:
        """Return the names of what has changed since the snapshot."""
        drawn = ProcessState(self._device)._generators() != self._generators()
        return [GENERATORS, *self.settings.changes()] if drawn else self.settings.changes()

    def restore(self) -> None:
        self.settings.restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)
