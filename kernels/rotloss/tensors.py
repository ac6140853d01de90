"""Checks on the tensors of a call. Each raises with the argument's name."""

import sys

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from rotloss.formula.op import DType
from rotloss.torch_internals import (
    dispatch_mode_count,
    forward_mode_is_active,
    functorch_is_active,
    jit_is_tracing,
)


def torchvision_format(boxes: object) -> str | None:
    """Return the format of torchvision's `BoundingBoxes`, such as "CXCYWHR", or None for any other object."""
    module = sys.modules.get("torchvision.tv_tensors")  # such boxes cannot exist before it is imported
    if module is None or not isinstance(boxes, module.BoundingBoxes):
        return None
    return boxes.format.name


def _check_other_type(name: str, boxes: object) -> None:
    """Check boxes that are not a plain tensor. torchvision's may declare a format that would be misread."""
    if not isinstance(boxes, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(boxes).__name__}")
    format = torchvision_format(boxes)
    if format in ("CXCYWHR", "XYWHR"):
        raise ValueError(
            f"{name} holds torchvision's {format} boxes, whose angles are in degrees and anticlockwise: "
            f'pass rotloss.conventions.convert({name}, "{format.lower()}", "radians")'
        )
    if format not in (None, "XYXY", "XYXYXYXY"):
        raise ValueError(
            f"{name} holds torchvision's {format} boxes, but upright boxes must be XYXY: convert them"
        )


def check_boxes(name: str, boxes: Tensor, widths: tuple[int, ...] = (5,)) -> None:
    if type(boxes) is not Tensor:
        _check_other_type(name, boxes)
    if boxes.ndim == 0 or boxes.shape[-1] not in widths:
        shapes = " or ".join(
            "(..., 8) or (..., 4, 2)" if width == 8 else f"(..., {width})" for width in widths
        )
        raise ValueError(f"{name} must have shape {shapes}, not {tuple(boxes.shape)}")
    if boxes.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {boxes.dtype}")


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def is_number(value: object) -> bool:
    # Some versions of torch.compile cannot ask a number that varies for an attribute.
    return isinstance(value, (int, float)) or hasattr(value, "__float__")


def check_avg_factor(avg_factor: float | Tensor, reduction: str, pred: Tensor) -> None:
    if reduction == "sum":
        raise ValueError("avg_factor cannot be used with reduction='sum'")
    if isinstance(avg_factor, Tensor):
        if avg_factor.numel() != 1:
            raise ValueError(f"avg_factor must be one number, not shape {tuple(avg_factor.shape)}")
        if not avg_factor.is_cpu:
            check_device("avg_factor", avg_factor, "pred", pred)
    elif not is_number(avg_factor):
        raise TypeError(f"avg_factor must be a number or a tensor, not {avg_factor!r}")


def needs_gradient(*values: object) -> bool:
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            return torch.is_grad_enabled()
    return False


def refuse_tangents(*inputs: object) -> None:
    """Raise an error in forward-mode differentiation, which would otherwise lose its tangents silently."""
    if not forward_mode_is_active():
        return
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError("rotloss has no forward mode: use the rotref loss with xp=torch for it")


def is_traced() -> bool:
    """Return whether operators are being recorded or tensors are fake.

    A kernel must then run as an operator.
    """
    if is_compiling():
        return True
    if functorch_is_active():
        raise RuntimeError("rotloss does not run under torch.func: use the rotref loss with xp=torch there")
    return dispatch_mode_count() > 0 or jit_is_tracing()


def working_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    """Return float64 if either tensor has it, and otherwise float32.

    Half precision is too coarse for coordinates.
    """
    return torch.float64 if a.dtype is torch.float64 or b.dtype is torch.float64 else torch.float32


def plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a tensor of `dtype` whose memory a kernel can read as it is."""
    if tensor.dtype is dtype and not tensor.is_neg():
        return tensor
    return tensor.detach().to(dtype).resolve_neg()


def precision(dtype: torch.dtype) -> DType:
    """Return the name that formulas use for a working dtype."""
    return "float64" if dtype is torch.float64 else "float32"
