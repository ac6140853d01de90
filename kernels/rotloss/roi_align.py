"""Rotated RoIAlign in plain PyTorch.

Each output bin is a weighted sum of cells of the feature map, with the same weights in every channel. The
operator is therefore a sparse matrix, and its gradient is the transposed matrix. `embedding_bag` multiplies
by either one without storing a value for each sample and channel.
"""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rotloss import shapes, tensors
from rotloss.arguments import flag, positive

MAX_SAMPLES_PER_REGION = 1 << 22
_SAMPLES_PER_CHUNK = 1 << 19
_CHANNELS_PER_BLOCK = 32


class _Settings(NamedTuple):
    rows: int
    columns: int
    spatial_scale: float
    sampling_ratio: int
    aligned: bool
    clockwise: bool


class _Matrix(NamedTuple):
    """The entries of the sparse matrix for some consecutive regions, sorted by bin."""

    regions: slice
    bins: Tensor  # Counted from the first bin of these regions.
    cells: Tensor  # Counted through all images of the batch.
    weights: Tensor


def _bin_layout(rois: Tensor, settings: _Settings) -> tuple[Tensor, Tensor, Tensor]:
    """Return each region's size in cells, the size of its bins, and its samples per bin, as (x, y)."""
    size = rois[:, 3:5] * settings.spatial_scale
    if not settings.aligned:
        size = size.clamp(min=1)
    bin_size = torch.stack([size[:, 0] / settings.columns, size[:, 1] / settings.rows], 1)
    if settings.sampling_ratio:
        return size, bin_size, torch.full_like(size, settings.sampling_ratio)
    # A region that is not finite takes one sample per bin, which carries the NaN to the output.
    return size, bin_size, bin_size.ceil().where(rois.isfinite().all(1, keepdim=True), 1)


def _check_regions(rois: Tensor, samples: Tensor, batch_size: int, settings: _Settings) -> None:
    image = rois[:, 0]
    faults = {
        f"its image index must be a whole number below the batch size, {batch_size}, and not negative": (
            (image < 0) | (image >= batch_size) | (image != image.floor())
        ),
        "its sides must not be negative": (rois[:, 3:5] < 0).any(1) & settings.aligned,
        f"it needs more than {MAX_SAMPLES_PER_REGION:,} samples, so set a small positive sampling_ratio": (
            samples > MAX_SAMPLES_PER_REGION
        ),
    }
    for fault, affected in faults.items():
        if affected.any():
            row = int(affected.nonzero()[0])
            raise ValueError(f"rois[{row}] is {rois[row].tolist()}: {fault}")


def _sample_points(rois: Tensor, settings: _Settings, total: int) -> tuple[Tensor, ...]:
    """Return each sample's bin, image, x and y in cells, and share of its bin's mean."""
    size, bin_size, counts = _bin_layout(rois, settings)
    bins_per_region = settings.rows * settings.columns
    per_bin = counts.prod(1).long().repeat_interleave(bins_per_region)
    bins = torch.repeat_interleave(per_bin, output_size=total)
    place = torch.arange(total, device=rois.device) - (per_bin.cumsum(0) - per_bin)[bins]

    centre = rois[:, 1:3] * settings.spatial_scale - (0.5 if settings.aligned else 0.0)
    # In float32, PyTorch's cosine can be one bit off the C library's, which shows on a large map.
    angle = rois[:, 5:].double() * (1 if settings.clockwise else -1)
    turn = torch.cat([angle.cos(), angle.sin()], 1).to(rois.dtype)
    by_region = torch.cat([rois[:, :1], centre, -size / 2, bin_size, counts, turn], 1)
    image, cx, cy, left, top, bin_w, bin_h, nx, ny, cos, sin = by_region.T[:, bins // bins_per_region]

    row, column = bins // settings.columns % settings.rows, bins % settings.columns
    u = left + column * bin_w + (place % nx + 0.5) * bin_w / nx
    v = top + row * bin_h + (place // nx + 0.5) * bin_h / ny
    return bins, image.long(), u * cos - v * sin + cx, u * sin + v * cos + cy, 1 / (nx * ny)


def _neighbours(position: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the two cells around each position on one axis, and their weights, both of shape (N, 2).

    The first and last cells extend one cell beyond their centres. Further out, the weights are zero.
    """
    clamped = position.nan_to_num().clamp(0, length - 1)
    low = clamped.long()
    fraction = clamped - low
    # Multiplying by zero turns a position that is not finite into NaN weights.
    inside = ((position >= -1) & (position <= length)) + 0 * position
    cells = torch.stack([low, (low + 1).clamp(max=length - 1)], 1)
    return cells, torch.stack([1 - fraction, fraction], 1) * inside[:, None]


def _matrices(rois: Tensor, shape: Sequence[int], settings: _Settings) -> Iterator[_Matrix]:
    """Yield the matrix in chunks, so that large regions with `sampling_ratio=0` take bounded memory."""
    batch_size, _, height, width = shape
    on_host = rois.cpu()
    samples = _bin_layout(on_host, settings)[2].prod(1) * (settings.rows * settings.columns)
    _check_regions(on_host, samples, batch_size, settings)
    samples, start = samples.long(), 0
    for length in (samples.cumsum(0) // _SAMPLES_PER_CHUNK).unique(return_counts=True)[1].tolist():
        regions = slice(start, start + length)
        start += length
        bins, image, x, y, share = _sample_points(rois[regions], settings, int(samples[regions].sum()))
        (columns, across), (rows, down) = _neighbours(x, width), _neighbours(y, height)
        cells = ((image[:, None] * height + rows) * width)[:, :, None] + columns[:, None]
        weights = (down * share[:, None])[:, :, None] * across[:, None]
        yield _Matrix(regions, bins.repeat_interleave(4), cells.flatten(), weights.flatten())


def _group_starts(groups: Tensor, count: int) -> Tensor:
    """Return where each of the groups 0 to `count` - 1 begins in a sorted list."""
    return torch.searchsorted(groups, torch.arange(count, device=groups.device))


def _weighted_sums(table: Tensor, index: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Add up `weights * table[index]` within each group."""
    table = table.to(weights.dtype).contiguous()
    return embedding_bag(index, table, starts, mode="sum", per_sample_weights=weights)


def _channel_blocks(maps: Tensor) -> list[slice]:
    """Split the channels on the CPU, so that the gathered cells stay in its caches."""
    step = _CHANNELS_PER_BLOCK if maps.is_cpu else maps.shape[1]
    return [slice(start, start + step) for start in range(0, maps.shape[1], step)]


def _sorted_cells(cells: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Sort the entries by cell. Return their order, each one's place among the cells in use, and those."""
    height, width = shape[2:]
    ordered, order = cells.sort(stable=True)
    used, places = ordered.unique_consecutive(return_inverse=True)
    return order, places, (used // (height * width), used // width % height, used % width)


def _pool(input: Tensor, rois: Tensor, *options: Any) -> Tensor:
    settings = _Settings(*options)
    output = _empty_output(input, rois, *options)
    for matrix in _matrices(rois, input.shape, settings):
        order, places, used = _sorted_cells(matrix.cells, input.shape)
        index = torch.empty_like(places).scatter_(0, order, places)
        pooled = output[matrix.regions].permute(0, 2, 3, 1)
        starts = _group_starts(matrix.bins, pooled.shape[:3].numel())
        for channels in _channel_blocks(input):
            table = input.detach()[:, channels].permute(0, 2, 3, 1)[used]
            sums = _weighted_sums(table, index, matrix.weights, starts)
            pooled[..., channels] = sums.unflatten(0, pooled.shape[:3])
    return output


def _spread(gradient: Tensor, rois: Tensor, shape: Sequence[int], *options: Any) -> Tensor:
    """Multiply by the transposed matrix. No sum is atomic, so the result is deterministic on a GPU too."""
    output = rois.new_zeros(shape)
    for matrix in _matrices(rois, shape, _Settings(*options)):
        order, places, used = _sorted_cells(matrix.cells, shape)
        bins, weights, starts = matrix.bins[order], matrix.weights[order], _group_starts(places, len(used[0]))
        for channels in _channel_blocks(output):
            table = gradient.detach()[matrix.regions, channels].permute(0, 2, 3, 1).flatten(0, 2)
            sums = _weighted_sums(table, bins, weights, starts)
            by_cell = output[:, channels].permute(0, 2, 3, 1)
            # The first chunk is usually the only one, and need not read the zeros that it replaces.
            by_cell[used] = sums + by_cell[used] if matrix.regions.start else sums
    return output.to(gradient.dtype)


def _empty_output(input: Tensor, rois: Tensor, rows: int, columns: int, *_: Any) -> Tensor:
    return input.new_empty(rois.shape[0], input.shape[1], rows, columns)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape, ctx.options = inputs[0].shape, inputs[-len(_Settings._fields) :]


def _pool_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    spread = torch.ops.rotloss.spread_regions(gradient, *ctx.saved_tensors, ctx.shape, *ctx.options)
    return spread, None, *[None] * len(ctx.options)


def _spread_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    pooled = torch.ops.rotloss.pool_regions(gradient, *ctx.saved_tensors, *ctx.options)
    return pooled, None, None, *[None] * len(ctx.options)


def _define(name: str, arguments: str, function: Any, fake: Any, backward: Any) -> None:
    """Register an operator. `custom_op` would import TorchDynamo at the first call, which takes seconds."""
    options = "int rows, int columns, float spatial_scale, int sampling_ratio, bool aligned, bool clockwise"
    torch.library.define(name, f"({arguments}, {options}) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)
    torch.library.register_autograd(name, backward, setup_context=_save_for_backward)


_define("rotloss::pool_regions", "Tensor input, Tensor rois", _pool, _empty_output, _pool_backward)
_define(
    "rotloss::spread_regions",
    "Tensor gradient, Tensor rois, SymInt[] shape",
    _spread,
    lambda gradient, rois, shape, *_: gradient.new_empty(shape),
    _spread_backward,
)


def _whole_number(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """Pool a feature map over rotated regions. The arguments are those of mmcv's operator of this name.

    Each region is divided into a grid of bins. A bin's value is the mean of evenly spaced bilinear samples.

    Args:
        input: Feature maps of shape (B, C, H, W).
        rois: Regions of shape (K, 6), as (image index, cx, cy, w, h, θ), in pixels and radians.
        output_size: The number of bins, as (rows, columns) or as one number for both. The columns divide
            the side `w`.
        spatial_scale: Cells of the feature map per pixel, such as 1/8 for a stride of 8.
        sampling_ratio: Samples along each side of a bin. With 0 or less, each side takes its length in
            cells, rounded up.
        aligned: If true, cell i has its centre at i + 0.5. If false, its centre is at i, and a region's sides
            are raised to at least one cell.
        clockwise: Whether θ is clockwise in the image. **Pass True for boxes in the convention of rotloss,
            MMRotate and Ultralytics.** The default is mmcv's.

    Returns:
        A tensor of shape (K, C, rows, columns) with the dtype of `input`. It is differentiable in `input`,
        but not in `rois`. A region that holds NaN or infinity gives NaN.

    Raises:
        ValueError: If an image index is out of range, a side is negative while `aligned` is true, or a region
            needs more than 4,194,304 samples.

    Examples:
        >>> features = torch.rand(2, 256, 64, 64)
        >>> rois = torch.tensor([[1, 200.0, 120, 90, 30, 0.4]])
        >>> roi_align_rotated(features, rois, 7, spatial_scale=1 / 8, clockwise=True).shape
        torch.Size([1, 256, 7, 7])
    """
    if not isinstance(input, Tensor) or not input.is_floating_point():
        given = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise TypeError(f"input must be a floating-point tensor, not {given}")
    if input.ndim != 4 or 0 in input.shape[1:]:
        raise ValueError(f"input must have shape (B, C, H, W) with C, H, W > 0, not {tuple(input.shape)}")
    rois = shapes.as_list("rois", rois, (6,))
    tensors.check_device("rois", rois, "input", input)
    tensors.refuse_tangents(input)
    pair = output_size if isinstance(output_size, (tuple, list)) else (output_size, output_size)
    sizes = [_whole_number("output_size", size) for size in pair]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"output_size must be one or two positive numbers, not {output_size!r}")
    return torch.ops.rotloss.pool_regions(
        input,
        rois.detach().to(tensors.working_dtype(input, rois)),
        *sizes,
        positive("spatial_scale", spatial_scale),
        max(_whole_number("sampling_ratio", sampling_ratio), 0),
        flag("aligned", aligned),
        flag("clockwise", clockwise),
    )
