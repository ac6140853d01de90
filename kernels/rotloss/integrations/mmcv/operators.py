"""The operators of mmcv that MMRotate's common detectors need, each with the signature of mmcv's own."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import rotloss
from rotloss.geometry.iou import Mode
from rotloss.tensors import needs_gradient, working_dtype

_Pair = int | tuple[int, int]


def _pair(value: _Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value


def _torchvision(operator: str) -> ModuleType:
    try:
        import torchvision.ops
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"rotloss takes mmcv's {operator} from torchvision: install it") from error
    return torchvision.ops


def _iou(a: Tensor, b: Tensor, width: int, mode: Mode, aligned: bool) -> Tensor:
    if not (len(a) and len(b)):
        return a.new_zeros(len(a)) if aligned else a.new_zeros(len(a), len(b))
    iou = rotloss.skew_iou if aligned else rotloss.pairwise_skew_iou
    # DOTAMetric leaves the score in a further column.
    return iou(a.detach()[:, :width], b.detach()[:, :width], mode).to(a.dtype)


def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: Mode = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    if not clockwise:
        bboxes1, bboxes2 = (torch.cat([x[..., :4], -x[..., 4:]], -1) for x in (bboxes1, bboxes2))
    return _iou(bboxes1, bboxes2, 5, mode, aligned)


def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: Mode = "iou", aligned: bool = False) -> Tensor:
    return _iou(bboxes1, bboxes2, 8, mode, aligned)


# mmcv appends the labels to the boxes, and then suppresses across labels all the same.
def _nms_rotated(
    boxes: Tensor, scores: Tensor, order: Tensor, ranked: Tensor, labels: Tensor, threshold: float, _: bool
) -> Tensor:
    return rotloss.nms(boxes[:, :5], scores, threshold)


def _nms_quadri(
    boxes: Tensor, scores: Tensor, order: Tensor, ranked: Tensor, threshold: float, _: bool
) -> Tensor:
    return rotloss.nms(boxes[:, :8], scores, threshold)


def _nms_upright(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    dtype = working_dtype(boxes, scores)
    boxes = torch.cat([boxes[:, :2].to(dtype), boxes[:, 2:].to(dtype) + offset], 1)
    return _torchvision("nms").nms(boxes, scores.to(dtype), iou_threshold)


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    return rotloss.skew_iou(box1, box2)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    return rotloss.skew_iou_3d(box3d1, box3d2)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        raise NotImplementedError(
            f"mmcv's roi_align with pool_mode={pool_mode!r} is not compiled, and rotloss serves only 'avg'"
        )
    dtype = working_dtype(features, rois)
    pooled = _torchvision("roi_align").roi_align(
        features.to(dtype), rois.detach().to(dtype), output_size, spatial_scale, sampling_ratio, aligned
    )
    return pooled.to(features.dtype)


def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Add to each cell the features under its own box, as R3Det does (Yang et al., 2021).

    The features are read at the box's centre, and with `points=5` also at its corners.
    """
    if points not in (1, 5):
        raise ValueError(f"points must be 1 or 5, not {points!r}")
    images, _, height, width = features.shape
    dtype = working_dtype(features, best_rbboxes)
    boxes = best_rbboxes.detach().to(dtype).reshape(images, height, width, 5)
    # mmcv takes a box's first number for the row, not the column. Its trained weights depend on that.
    row, column, w, h = (boxes[..., :4] * spatial_scale).unbind(-1)
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    total = source = features.to(dtype)
    for along, across in [(0, 0), (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5)][:points]:
        x = column + along * w * cos - across * h * sin
        y = row + along * w * sin + across * h * cos
        # The map's edge reaches one cell further, and beyond that a point reads nothing.
        inside = ((x >= -1) & (x <= width) & (y >= -1) & (y <= height))[..., None]
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).where(inside, 0)
        read = grid_sample(source, grid, padding_mode="border", align_corners=False)
        total = torch.addcmul(total, read, inside.movedim(-1, 1).to(dtype))
    return total.to(features.dtype)


class RoIAlignRotatedFunction:
    """Replaces the autograd function that mmcv's `RoIAlignRotated` layer calls."""

    apply = staticmethod(rotloss.roi_align_rotated)


def _hold_offsets_at_border(offset: Tensor, kernel_size: torch.Size, *steps: _Pair) -> Tensor:
    """Stop the gradient of samples at exactly -1, where mmcv gives none and torchvision gives one.

    Offsets start at zero, so with padding this applies to the whole first row and column of a new layer.
    """
    offset = offset.unflatten(1, (-1, *kernel_size, 2))  # (B, groups, kernel rows, kernel columns, 2, H, W)
    starts = []
    for axis, (stride, padding, dilation) in enumerate(zip(*map(_pair, steps), strict=True)):
        taps = torch.arange(kernel_size[axis], device=offset.device) * dilation
        starts.append(
            taps[:, None] + torch.arange(offset.shape[5 + axis], device=offset.device) * stride - padding
        )
    rows, columns = torch.broadcast_tensors(starts[0][:, None, :, None], starts[1][None, :, None, :])
    position = torch.stack([rows, columns], 2) + offset.detach()
    return offset.where(position != -1, offset.detach()).flatten(1, 4)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Compute a deformable convolution (Zhu et al., 2019).

    torchvision infers both group counts from the shapes.
    """
    result_dtype, dtype = offset.dtype, working_dtype(input, offset)  # mmcv's result has the offsets' dtype.
    offset = offset.to(dtype)
    if needs_gradient(offset):
        offset = _hold_offsets_at_border(offset, weight.shape[2:], stride, padding, dilation)
    mask, bias = (None if x is None else x.to(dtype) for x in (mask, bias))
    output = _torchvision("deform_conv2d").deform_conv2d(
        input.to(dtype), offset, weight.to(dtype), bias, stride, padding, dilation, mask
    )
    return output.to(result_dtype)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Compute a deformable convolution without a mask (Dai et al., 2017), as S2ANet uses it."""
    if bias is not False:
        raise ValueError("mmcv's deform_conv2d has no bias")
    return modulated_deform_conv2d(input, offset, None, weight, None, stride, padding, dilation)


def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """Return every rotation of each filter (Zhou et al. 2017), for S2ANet's oriented convolution.

    `input` is (outputs, inputs, orientations, height, width). `indices` is (orientations, height, width,
    rotations), and gives the place, counted from 1, to which each rotation moves a weight.
    """
    sources = indices.flatten(0, 2).T.argsort(1)
    rotated = input.flatten(2)[:, :, sources].transpose(1, 2)
    return rotated.reshape(len(input) * len(sources), -1, *input.shape[3:])


# Functions of the compiled module `mmcv._ext`, which mmcv's Python code goes on wrapping.
COMPILED = {
    "nms_rotated": _nms_rotated,
    "nms_quadri": _nms_quadri,
    "nms": _nms_upright,
    "get_compiler_version": lambda: "none (operators from rotloss)",
    "get_compiling_cuda_version": lambda: "none (operators from rotloss)",
}
# Python functions, by the module of `mmcv.ops` that holds them. mmcv's own would fill a result with zeros
# first, which doubles the memory of an IoU matrix, and would call a compiled backward pass.
WRAPPERS: dict[str, list[Callable[..., Any]]] = {
    "active_rotated_filter": [active_rotated_filter],
    "box_iou_rotated": [box_iou_rotated],
    "box_iou_quadri": [box_iou_quadri],
    "deform_conv": [deform_conv2d],
    "diff_iou_rotated": [diff_iou_rotated_2d, diff_iou_rotated_3d],
    "modulated_deform_conv": [modulated_deform_conv2d],
    "roi_align": [roi_align],
    "roi_align_rotated": [rotloss.roi_align_rotated, RoIAlignRotatedFunction],
    "rotated_feature_align": [rotated_feature_align],
}
