"""The shapes that public functions accept. Each function checks an argument, and returns its standard form.

In the standard form, a box's numbers lie along the last axis, and tensors that pair up have the same leading
axes. The results are views wherever possible, so gradients reach the caller's tensors.
"""

from torch import Tensor

from rotloss.tensors import check_boxes, check_device


def flat_corners(boxes: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Turn (..., 4, 2) corners into (..., 8) if that width is accepted, and return anything else as it is."""
    # Inside a fused function, reading the whole shape would count as a use of the batch size.
    has_points = 8 in widths and isinstance(boxes, Tensor) and boxes.ndim > 1 and boxes.size(-1) == 2
    return boxes.flatten(-2) if has_points and boxes.size(-2) == 4 else boxes


def as_boxes(name: str, boxes: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Return (..., width) boxes."""
    boxes = flat_corners(boxes, widths)
    check_boxes(name, boxes, widths)
    return boxes


def as_list(name: str, boxes: Tensor, widths: tuple[int, ...], batched: bool = False) -> Tensor:
    """Return (N, width) boxes, or (..., N, width) if they may be `batched`."""
    if type(boxes) is Tensor:  # The usual call is accepted in the fewest steps.
        shape = boxes.shape
        if len(shape) == 2 and shape[1] in widths and not boxes.dtype.is_complex:
            return boxes
    rows = as_boxes(name, boxes, widths)
    if rows.ndim < 2 or (rows.ndim > 2 and not batched):
        accepted = [f"(N, {width})" for width in widths] + (["(N, 4, 2)"] if 8 in widths else [])
        raise ValueError(f"{name} must have shape {' or '.join(accepted)}, not {tuple(boxes.shape)}")
    return rows


def broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Return whether broadcasting can turn `shape` into `whole`."""
    extra = len(whole) - len(shape)
    return extra >= 0 and all(size == 1 or size == whole[extra + i] for i, size in enumerate(shape))


def as_partner(name: str, boxes: Tensor, widths: tuple[int, ...], first_name: str, first: Tensor) -> Tensor:
    """Return one box per box of `first`. The boxes are broadcast if necessary, but `first` never is."""
    rows = as_boxes(name, boxes, widths)
    check_device(name, rows, first_name, first)
    if rows.ndim == first.ndim and rows.shape == first.shape:
        return rows
    own, leading = rows.shape[:-1], first.shape[:-1]
    if len(own) == len(leading) and own == leading:
        return rows
    if not broadcasts_to(own, leading):
        raise ValueError(
            f"{name} has shape {tuple(boxes.shape)}, but {first_name} has {tuple(first.shape)}: "
            f"{name} must have one box per box of {first_name}, or broadcast to that"
        )
    return rows.expand(*leading, -1)


def as_pair(
    names: tuple[str, str], first: Tensor, second: Tensor, widths: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return two sets of boxes that pair up row by row."""
    if type(first) is Tensor and type(second) is Tensor:  # The usual call is accepted in the fewest steps.
        shape, dtype = first.shape, first.dtype
        is_valid = shape and shape[-1] in widths and not dtype.is_complex
        is_alike = shape == second.shape and dtype is second.dtype
        if is_valid and is_alike and ((first.is_cpu and second.is_cpu) or first.device == second.device):
            return first, second
    first = as_boxes(names[0], first, widths)
    return first, as_partner(names[1], second, widths, names[0], first)


def as_weight(weight: Tensor, pred: Tensor) -> Tensor:
    """Return one weight per box of `pred`, or one per number. `pred` is in the standard form."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    check_device("weight", weight, "pred", pred)
    shape = pred.shape
    weights = flat_corners(weight, (shape[-1],)) if weight.ndim > len(shape) else weight
    if weights.ndim == len(shape) and weights.size(-1) == 1:
        weights = weights.squeeze(-1)
    if weights.shape != (shape if weights.ndim == len(shape) else shape[:-1]):
        accepted = f"{tuple(shape[:-1])}, {(*shape[:-1], 1)} or {tuple(shape)}"
        raise ValueError(f"weight must have shape {accepted}, not {tuple(weight.shape)}")
    return weights


def as_sets(
    names: tuple[str, str], first: Tensor, second: Tensor, widths: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return (..., N, width) and (..., M, width) boxes, whose batch axes have been broadcast together."""
    a, b = as_list(names[0], first, widths, batched=True), as_list(names[1], second, widths, batched=True)
    check_device(names[1], b, names[0], a)
    if a.ndim == b.ndim and (a.ndim == 2 or a.shape[:-2] == b.shape[:-2]):
        return a, b
    axes = max(a.ndim, b.ndim)
    own, other = ((1,) * (axes - x.ndim) + tuple(x.shape[:-2]) for x in (a, b))
    if any(p != q and p != 1 and q != 1 for p, q in zip(own, other, strict=True)):
        raise ValueError(
            f"{names[1]} has shape {tuple(second.shape)}, but {names[0]} has {tuple(first.shape)}: "
            "their batch sizes must be equal, or 1"
        )
    batch = [q if p == 1 else p for p, q in zip(own, other, strict=True)]
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
