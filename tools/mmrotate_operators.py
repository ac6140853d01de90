"""Time rotated RoIAlign and deformable convolution against mmcv's compiled CPU operators, and compare values.

python -m tools.mmrotate_operators > results/mmrotate-operators.md

This needs an environment whose mmcv is compiled, such as one with conda-forge's mmcv.
"""

import time
from collections.abc import Callable
from functools import partial

import mmcv.ops
import torch
from torch import Tensor

import rotloss
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Document, Table
from rotloss.integrations.mmcv import operators

ROUNDS, IMAGE_SIZE, CHANNELS = 3, 1024, 256
# The number of regions, the stride of the map, and sampling_ratio.
POOLINGS = [(512, 4, 2), (512, 16, 2), (512, 8, 0), (8, 32, 2)]


def uniform(*shape: int) -> Tensor:
    return 2 * torch.rand(shape) - 1


def compare(functions: list[Callable[..., Tensor]], *inputs: Tensor) -> list[str]:
    """Time mmcv's function and its replacement, each with its backward pass."""
    inputs = tuple(x.requires_grad_() for x in inputs)
    upstream = uniform(*functions[0](*inputs).shape)
    seconds, results = [float("inf")] * 2, {}
    for _ in range(ROUNDS):
        for side, function in enumerate(functions):
            start = time.perf_counter()
            output = function(*inputs)
            results[side] = (output, *torch.autograd.grad(output, inputs, upstream))
            seconds[side] = min(seconds[side], time.perf_counter() - start)
    difference = max((a - b).abs().max().item() for a, b in zip(*results.values(), strict=True))
    return [*(f"{1000 * s:,.0f} ms" for s in seconds), f"{seconds[0] / seconds[1]:.1f}×", f"{difference:.1e}"]


def compare_pooling(count: int, stride: int, sampling_ratio: int) -> list[str]:
    """Compare RoIAlign on regions with sides of 4 to 28 cells, as on one level of a feature pyramid."""
    image, x, y, w, h, angle = torch.rand(6, count)
    sides = [stride * (4 + 24 * side) for side in (w, h)]
    regions = torch.stack([image.round(), IMAGE_SIZE * x, IMAGE_SIZE * y, *sides, 2 * torch.pi * angle], 1)

    def pool(function: Callable[..., Tensor], features: Tensor) -> Tensor:
        return function(features, regions, 7, 1 / stride, sampling_ratio, True, True)

    cells = IMAGE_SIZE // stride
    functions = [partial(pool, module.roi_align_rotated) for module in (mmcv.ops, rotloss)]
    name = f"RoIAlign, {count} regions, {cells} × {cells} cells, sampling_ratio={sampling_ratio}"
    return [name, *compare(functions, uniform(2, CHANNELS, cells, cells))]


def compare_convolution() -> list[str]:
    """Compare deformable convolution. As in S2ANet, the offsets need no gradient."""
    offset, weight = 3 * uniform(2, 18, 16, 16), uniform(CHANNELS, CHANNELS, 3, 3) / 48

    def convolve(function: Callable[..., Tensor], features: Tensor) -> Tensor:
        return function(features, offset, weight, 1, 1)

    functions = [partial(convolve, module.deform_conv2d) for module in (mmcv.ops, operators)]
    return ["Deformable convolution, 3 × 3, 16 × 16 cells", *compare(functions, uniform(2, CHANNELS, 16, 16))]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = [*(compare_pooling(*case) for case in POOLINGS), compare_convolution()]
    note = (
        f"Times are the best of {ROUNDS} for the forward and backward passes together, on two maps of "
        f"{CHANNELS} channels, against mmcv {mmcv.__version__}. RoIAlign has 7 × 7 bins. The difference is "
        "the largest in any value or gradient, with features and upstream gradients between -1 and 1."
    )
    table = Table("Served operators", ["operator", "mmcv", "rotloss", "speed-up", "difference"], rows, note)
    blocks = [environment.headline(environment.describe()), table]
    print(as_markdown(Document("mmrotate operators", blocks)), end="")


if __name__ == "__main__":
    main()
