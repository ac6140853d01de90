"""Operators that only move numbers. PyTorch itself says where to, by moving their serial numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rotloss.formula import op
from rotloss.formula.op import Value
from rotloss.formula.tracing.axes import Array
from rotloss.formula.tracing.memory import Memory, convert, each

NAMES = {
    *("cat", "stack", "roll", "flip", "repeat", "rot90", "clone", "constant_pad_nd"),
    *("block_diag", "diag_embed", "tril", "triu", "index", "index_select", "gather", "take"),
    *("index_put", "index_copy", "scatter", "select_scatter", "slice_scatter", "diagonal_scatter"),
}
_INDICES = ("index", "indices")


def _chosen(index: Array, candidates: list[Array], negative: bool) -> Array:
    """candidates[index], element by element. An index out of range gives NaN."""

    def choose(place: Value, *values: Value) -> Value:
        place = op.where(place < 0, place + len(values), place) if negative else place
        chosen = op.constant(math.nan, values[0].dtype)
        for i, value in enumerate(values):
            chosen = op.where(op.equal(place, i), value, chosen)
        return chosen

    return each(choose, index, *candidates)


def _index(x: Array, indices: list[Any], memory: Memory) -> Array:
    """x[indices], where some of the indices depend on the boxes."""
    varying = [dim for dim, index in enumerate(indices) if index is not None and memory.varies(index)]

    def taken(array: Any, indices: list[Any]) -> Any:
        places = torch.arange(array.size).view(array.shape)
        return array.ravel()[
            torch.ops.aten.index(places, [i if i is None else i.cpu() for i in indices]).numpy()
        ]

    if not varying:
        return taken(x, indices)
    dim, index = varying[0], indices[varying[0]]

    def replaced(fixed: Tensor) -> list[Any]:
        return [*indices[:dim], fixed.view(index.shape), *indices[dim + 1 :]]

    # The index that each element of the result uses is found by indexing a table of the indices.
    shape = (*x.shape[:dim], index.numel(), *x.shape[dim + 1 :])
    table = np.broadcast_to(memory.read(index).reshape(-1, *[1] * (x.ndim - dim - 1)), shape)
    candidates = [_index(x, replaced(torch.full(index.shape, i)), memory) for i in range(x.shape[dim])]
    return _chosen(taken(table, replaced(torch.arange(index.numel()))), candidates, negative=True)


def _by_boxes(name: str, arguments: dict[str, Any], memory: Memory, read: Callable[[Tensor], Array]) -> Array:
    """A move whose indices or mask depend on the boxes."""
    x = read(arguments["self"])
    if name == "gather":
        index, dim = memory.read(arguments["index"]), arguments["dim"] % x.ndim
        x = x[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
        return _chosen(index, np.split(x, x.shape[dim], dim), negative=False)
    if name == "index_select":
        return _index(x, [None] * (arguments["dim"] % x.ndim) + [arguments["index"]], memory)
    indices = arguments.get("indices", ())
    if name == "index_put" and len(indices) == 1 and indices[0].dtype is torch.bool:
        mask, values = memory.read(indices[0]), read(arguments["values"])
        if values.ndim <= x.ndim - mask.ndim or values.size == 1:
            mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
            return each(lambda m, new, old: op.where(m, convert(new, old.dtype), old), mask, values, x)
    if any(index is not None and index.dtype is torch.bool for index in indices):
        raise NotImplementedError("a mask gives it a shape that depends on the boxes; use torch.where")
    if name != "index":
        raise NotImplementedError("its indices depend on the boxes; use gather or torch.where")
    return _index(x, list(indices), memory)


def move(
    function: Any,
    name: str,
    arguments: dict[str, Any],
    out: Tensor,
    memory: Memory,
    read: Callable[[Tensor], Array],
) -> Array:
    if arguments.get("accumulate") or arguments.get("reduce"):
        raise NotImplementedError("it accumulates")
    indices = tree_leaves([arguments.get(key) for key in _INDICES])
    if any(index is not None and memory.varies(index) for index in indices):
        return _by_boxes(name, arguments, memory, read)
    values = [op.constant(0, memory.dtype_of(out))]  # for the places that the operator fills with zeros

    def serial(key: str, x: Any) -> Any:
        if key == "value":
            values.append(memory.number(x, memory.dtype_of(out)))
            return len(values) - 1
        if not isinstance(x, Tensor):
            return x
        if key in _INDICES:
            return x.cpu()
        values.extend(read(x).flat)
        return torch.arange(len(values) - x.numel(), len(values)).view(x.shape)

    moved = function(**{key: tree_map(lambda x, key=key: serial(key, x), x) for key, x in arguments.items()})  # type: ignore[misc]
    return np.array(values, object)[moved.numpy()]
