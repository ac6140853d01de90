"""Checking whether Triton can run on a device."""

import os
import shutil
import sys

import torch

_OLDEST = (7, 0)


def obstacle(device: torch.device) -> str | None:
    """Return the reason why Triton cannot run on the device, or None if it can.

    An empty kernel is launched, which also finds causes that are not listed here.
    """
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < _OLDEST:
        return "Triton needs a GPU of sm_{}{} or later, and this is sm_{}{}".format(*_OLDEST, *capability)
    # Triton builds a small C module for its launches. A cached one does not show that it can build another.
    # Triton's Windows build, triton-windows, brings its own compiler.
    if sys.platform != "win32" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc or clang, or set CC"
    try:
        from rotloss.gpu import calls
        from rotloss.gpu.binding import BoundKernel
        from rotloss.gpu.kernels.blocks import empty_kernel

        kernel = BoundKernel(empty_kernel, "float32", calls.hardware(device).wave)
        calls.run(calls.Call(kernel, 1, (), 1), device)
    except Exception as error:
        return f"Triton failed with {type(error).__name__}: {str(error).strip()[-300:]}"
    return None
