"""The N×M launcher."""

from functools import cache
from typing import Any

from torch import Tensor

from rotloss.formula.kernel import Kernel
from rotloss.formula.pairwise import plan
from rotloss.gpu import calls
from rotloss.gpu.emit import emit
from rotloss.gpu.kernels import pairwise_kernel

# On a GPU a warp takes one box against 32, so that it can skip those that are all far away.
_ROWS, _STEPS, _COLUMNS = (64, 2, 256) if calls.INTERPRETED else (1, 32, 32)


@cache
def _programs(kernel: Kernel) -> tuple[Any, ...]:
    return tuple(map(emit, plan(kernel).value))


def launch(kernel: Kernel, parameters: tuple[float, ...], a: Tensor, b: Tensor) -> Tensor:
    """For one box or more on each side, both of the kernel's dtype."""
    rows, columns = a.shape[0], b.shape[0]
    out = a.new_empty(rows, columns)
    programs = -(-rows // (_ROWS * _STEPS)) * -(-columns // _COLUMNS)
    arguments = (
        calls.matrix(a),
        calls.matrix(b),
        out,
        rows,
        columns,
        *_programs(kernel),
        _ROWS,
        _STEPS,
        _COLUMNS,
    )
    calls.run(calls.Call(pairwise_kernel, programs, arguments, 1), out.device)
    return out
