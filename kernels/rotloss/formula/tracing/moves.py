"""Operators that only move numbers. PyTorch itself says where to, by moving their serial numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotloss.formula import op
from rotloss.formula.op import Value
from rotloss.formula.tracing.axes import Array
from rotloss.formula.tracing.integers import NeedsConstant
from rotloss.formula.tracing.memory import Memory, convert, each
from rotloss.torch_internals import tree_leaves, tree_map

NAMES = {
    *("cat", "stack", "roll", "flip", "repeat", "rot90", "clone", "constant_pad_nd"),
    *("block_diag", "diag_embed", "tril", "triu", "index", "index_select", "gather", "take"),
    *(
        "index_put",
        "index_copy",
        "scatter",
        "scatter_add",
        "select_scatter",
        "slice_scatter",
        "diagonal_scatter",
    ),
}
_INDICES = ("index", "indices")


def _alike(*values: Value) -> list[Value]:
    """Give values one type. The elements of an integer tensor may be held in several."""
    dtypes = {value.dtype for value in values}
    dtype = "float64" if len(dtypes) > 1 or "int64" in dtypes else values[0].dtype
    return [convert(value, dtype) for value in values]


def _chosen(index: Array, candidates: list[Array], negative: bool) -> Array:
    """Return `candidates[index]` for each element. An index that is out of range gives NaN."""

    def choose(place: Value, *options: Value) -> Value:
        values = _alike(*options)
        place = op.where(place < 0, place + len(values), place) if negative else place
        chosen = op.constant(0 if values[0].dtype == "bool" else math.nan, values[0].dtype)
        for i, value in enumerate(values):
            chosen = op.where(op.equal(place, i), value, chosen)
        return chosen

    return each(choose, index, *candidates)


def _taken(array: Array, indices: list[Any]) -> Array:
    places = torch.arange(array.size, device="cpu").view(array.shape)
    return array.ravel()[torch.ops.aten.index(places, [i if i is None else i.cpu() for i in indices]).numpy()]


def _varying(indices: list[Any], memory: Memory) -> list[int]:
    return [dim for dim, index in enumerate(indices) if index is not None and memory.varies(index)]


def _each_choice(x: Array, indices: list[Any], dim: int, memory: Memory) -> tuple[Array, list[list[Any]]]:
    """Return the index along `dim` for each element of x[indices], and the indices for each choice."""
    index = indices[dim]

    def replaced(fixed: Tensor) -> list[Any]:
        return [*indices[:dim], fixed.view(index.shape), *indices[dim + 1 :]]

    # The index that each element of the result uses is found by indexing a table of the indices.
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    table = np.broadcast_to(memory.read(index).reshape(-1, *[1] * (x.ndim - dim - 1)), shape)
    choices = [replaced(torch.full(index.shape, i, device="cpu")) for i in range(x.shape[dim])]
    return _taken(table, replaced(torch.arange(index.numel(), device="cpu"))), choices


def _index(x: Array, indices: list[Any], memory: Memory) -> Array:
    """Return x[indices], where some of the indices depend on the inputs."""
    if not (varying := _varying(indices, memory)):
        return _taken(x, indices)
    index, choices = _each_choice(x, indices, varying[0], memory)
    return _chosen(index, [_index(x, choice, memory) for choice in choices], negative=True)


def _written(
    x: Array, index: Array, places: list[Array], values: Array, accumulate: bool, negative: bool
) -> Array:
    """Return x with values written into it. Where the index is i, `places[i]` is the position in `x.flat`.

    An index out of range turns all the numbers that it could have chosen into NaN.
    """
    out, values = x.copy(), np.broadcast_to(values, index.shape)
    for at in np.ndindex(index.shape):
        choice, is_invalid = index[at], None
        if choice.name == "constant":
            tests = {int(choice.literal): op.constant(1, "bool")}
        else:
            choice = op.where(choice < 0, choice + len(places), choice) if negative else choice
            tests = {i: op.equal(choice, i) for i in range(len(places))}
            is_invalid = ~((choice >= 0) & (choice < len(places)))
        for i, test in tests.items():
            old, new = out.flat[places[i][at]], values[at]
            old, new = (old, new) if old.dtype == new.dtype else _alike(old, new)
            if is_invalid is not None and old.dtype.startswith("float"):
                old = op.where(is_invalid, math.nan, old)
            out.flat[places[i][at]] = op.where(test, old + new if accumulate else new, old)
    return out


def _scatter(x: Array, dim: int, index: Array, values: Array, accumulate: bool) -> Array:
    serial = np.arange(x.size).reshape(x.shape)
    serial = serial[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    places = [np.broadcast_to(part, index.shape) for part in np.split(serial, x.shape[dim], dim)]
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    return _written(x, index, places, values, accumulate, negative=False)


def _by_values(
    name: str, arguments: dict[str, Any], memory: Memory, read: Callable[[Tensor], Array]
) -> Array:
    """Trace a move whose indices or mask depend on the inputs, or one that accumulates."""
    x = read(arguments["self"])
    if name == "gather":
        index, dim = memory.read(arguments["index"]), arguments["dim"] % x.ndim
        x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
        return _chosen(index, np.split(x, x.shape[dim], dim), negative=False)
    if name in ("scatter", "scatter_add"):
        if "src" in arguments:
            values = read(arguments["src"])
        else:
            values = np.array(memory.number_for(arguments["self"], arguments["value"]), object)
        accumulate = name == "scatter_add" or arguments.get("reduce") == "add"
        return _scatter(x, arguments["dim"] % x.ndim, memory.read(arguments["index"]), values, accumulate)
    if name == "index_select":
        return _index(x, [None] * (arguments["dim"] % x.ndim) + [arguments["index"]], memory)
    return _advanced_indexing(name, x, arguments, memory, read)


def _advanced_indexing(
    name: str, x: Array, arguments: dict[str, Any], memory: Memory, read: Callable[[Tensor], Array]
) -> Array:
    indices, accumulate = list(arguments.get("indices", ())), arguments.get("accumulate", False)
    masks = [index for index in indices if index is not None and index.dtype is torch.bool]
    if name == "index_put" and len(indices) == len(masks) == 1 and not accumulate:
        mask, values = memory.read(indices[0]), read(arguments["values"])
        if values.ndim <= x.ndim - mask.ndim or values.size == 1:
            mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
            return each(lambda m, *both: op.where(m, *_alike(*both)), mask, values, x)
    if name == "index" and not masks:
        return _index(x, indices, memory)
    if name == "index_put" and not masks and len(varying := _varying(indices, memory)) <= 1:
        dim = next(iter(varying), max(dim for dim, index in enumerate(indices) if index is not None))
        index, choices = _each_choice(x, indices, dim, memory)
        places = [_taken(np.arange(x.size).reshape(x.shape), choice) for choice in choices]
        return _written(x, index, places, read(arguments["values"]), accumulate, negative=True)
    tensors = filter(torch.is_tensor, tree_leaves(list(map(arguments.get, _INDICES))))
    reason = "its indices or its mask depend on the boxes. Use gather, scatter or torch.where"
    raise NeedsConstant(reason, *(value for tensor in tensors for value in memory.read(tensor).flat))


def move(
    function: Any,
    name: str,
    arguments: dict[str, Any],
    out: Tensor,
    memory: Memory,
    read: Callable[[Tensor], Array],
) -> Array:
    if arguments.get("reduce") == "multiply":
        raise NotImplementedError("it multiplies as it scatters. Use torch.where")
    accumulates = name == "scatter_add" or arguments.get("accumulate") or arguments.get("reduce")
    indices = tree_leaves([arguments.get(key) for key in _INDICES])
    if accumulates or _varying(indices, memory):
        return _by_values(name, arguments, memory, read)
    values = [op.constant(0, memory.dtype_of(out))]  # for the places that the operator fills with zeros

    def serial(key: str, x: Any) -> Any:
        if key == "value":
            values.append(memory.number_for(out, x))
            return len(values) - 1
        if not isinstance(x, Tensor):
            return x
        if key in _INDICES:
            return x.cpu()
        values.extend(read(x).flat)
        return torch.arange(len(values) - x.numel(), len(values)).view(x.shape)

    moved = function(**{key: tree_map(lambda x, key=key: serial(key, x), x) for key, x in arguments.items()})  # type: ignore[misc]
    return np.array(values, object)[moved.numpy()]
