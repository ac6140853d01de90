"""The properties of PyTorch's functions that the recorder needs, by function name."""

import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from rotloss.formula.kernel import Formula


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These make a tensor that the function may go on to write into, so they are recorded even with no stand-in.
FROM_DATA = _names("tensor as_tensor asarray new_tensor")
FACTORIES = _names("zeros ones empty full eye arange linspace scalar_tensor") | FROM_DATA
_LIKE = _names(
    "zeros_like ones_like empty_like full_like new new_zeros new_ones new_empty new_full new_tensor"
)
_SHAPED_AS = _names("expand_as view_as reshape_as")
COPIES = _names("clone repeat tile expand") | _LIKE

# The whole numbers among the arguments of these may follow from the batch size.
RESHAPES = _names("view reshape unflatten")
SIZED = RESHAPES | _names(
    """zeros ones empty full arange new new_zeros new_ones new_empty new_full expand broadcast_to repeat tile
    repeat_interleave split narrow getitem setitem new_input"""
)

# The numbers among the arguments of these have no effect on shapes, so they can be a kernel's parameters.
ELEMENTWISE = _names(
    """add sub rsub subtract mul multiply div divide truediv true_divide floordiv floor_divide mod remainder
    fmod pow float_power lt le gt ge eq ne greater less clamp clip clamp_min clamp_max where masked_fill fill
    lerp addcmul addcdiv copysign nan_to_num xlogy softplus leaky_relu hardtanh logit maximum minimum
    smooth_l1_loss huber_loss"""
)
_FIRST_NUMBER = dict.fromkeys(ELEMENTWISE | FROM_DATA | {"scalar_tensor", "full_like", "built_in"}, 0)
_FIRST_NUMBER |= {"full": 1, "new_full": 2, "setitem": 2}

REDUCTIONS = _names(
    """sum mean nansum nanmean prod max min amax amin median quantile std var norm vector_norm dist dot matmul
    logsumexp any all count_nonzero"""
)
# These take a `reduction`, whose mean is the plain mean of the elements.
LOSSES = _names(
    """l1_loss mse_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    cosine_embedding_loss"""
)
# A sum or a mean commutes with these.
KEEP_VALUES = _names("clone contiguous float double to type_as squeeze neg pos")
# A range of row numbers is still one after these.
KEEP_ROW_NUMBERS = _names(
    """arange getitem unsqueeze view reshape expand expand_as repeat repeat_interleave to long cuda clone
    add mul"""
)

QUERIES = _names(
    """is_contiguous is_floating_point is_complex is_signed is_cpu is_cuda is_meta is_sparse is_leaf layout
    is_nested is_quantized is_mps is_xpu element_size itemsize get_device type result_type grad_fn
    stride storage_offset"""
)
# Python gets values from these, or a tensor whose shape depends on values.
READS = _names(
    """item tolist numpy array bool float_value int_value index complex_value contains repr str format
    reduce_ex equal allclose is_nonzero"""
)
ASSERTIONS = _names("assert assert_async is_all_true")
SHAPE_FROM_VALUES = _names("nonzero argwhere masked_select unique unique_consecutive bincount")
FAIL_ON_SINGULAR = _names("inv inverse cholesky solve")
AUTOGRAD_HOOKS = _names("register_hook retain_grad backward")

_REFLECTED = re.compile(r"[ri](add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|matmul)")
_RENAMED = {"__float__": "float_value", "__int__": "int_value", "__complex__": "complex_value"}


class BuiltIn(NamedTuple):
    """A built-in loss as a function on the tape. It takes pred, target, anchor and the loss's numbers."""

    formula: Formula
    options: tuple[Any, ...]
    widths: tuple[int, ...]
    names: tuple[str, str]


class Traits(NamedTuple):
    name: str  # The same for a function, its method, its operator and its in-place form.
    in_place: bool
    first_number: int  # From this position on, numbers are not part of the call.
    is_pytorch: bool  # Any other function could read Python state, which a tape cannot hold.


@lru_cache(maxsize=4096)
def traits(function: Callable[..., Any] | BuiltIn) -> Traits:
    if isinstance(function, BuiltIn):
        return Traits("built_in", False, 0, True)
    full = getattr(function, "__name__", "an operation").partition(".")[0]
    in_place = full in ("__setitem__", "__set__") or (full.endswith("_") and not full.endswith("__"))
    if full in ("__get__", "__set__"):
        full = getattr(function.__self__, "__name__", "a property")  # type: ignore[attr-defined]
    name = _RENAMED.get(full, full.strip("_")).removeprefix("linalg_")
    if full.startswith("__") and (match := _REFLECTED.fullmatch(name)):
        name, in_place = match[1], name.startswith("i")
    module = getattr(function, "__module__", None) or "torch"
    return Traits(name, in_place, _FIRST_NUMBER.get(name, sys.maxsize), module.partition(".")[0] == "torch")


def label(function: Callable[..., Any] | BuiltIn) -> str:
    """Return the name of a function for an error message."""
    if isinstance(function, BuiltIn):
        return f"rotloss's {function.formula.__name__}"
    name = traits(function).name
    return {"getitem": "indexing", "setitem": "indexing", "new_input": "a tensor"}.get(
        name, name.removesuffix("_value")
    )


def operands_read(name: str, operands: list[int]) -> list[int]:
    """Leave out the operands that only give a shape, a type or a device."""
    if name in QUERIES and name != "type":
        return []
    if name in _LIKE:
        return operands[1:]
    return operands[:1] if name in ("to", "type_as", *_SHAPED_AS) else operands


def operands_that_shape(name: str, operands: list[int]) -> list[int]:
    """Leave out the operands that only give a type or a device."""
    return operands if name.endswith("_like") or name in _SHAPED_AS else operands_read(name, operands)
