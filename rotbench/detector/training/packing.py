"""Plain data as the few types that `torch.load` takes with `weights_only`, and back."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rotbench.losses.snapshot import SCALARS

Packed = Any  # a scalar, or a kind with its content and one detail
UNPACKABLE = object()


def pack(value: Any, known: dict[int, Packed]) -> Packed:
    """Convert a value to a form that a checkpoint can hold.

    `known` maps the `id` of each object that is already packed, so that an object with two names stays one
    object.
    """
    if (kind := type(value)) in SCALARS:
        return known.get(id(value), value)
    if id(value) not in known:
        known[id(value)] = UNPACKABLE
        # An array of text raises, as does a tensor from inside `vmap`.
        with suppress(TypeError, ValueError, RuntimeError):
            if kind is Tensor and value.layout == torch.strided:
                known[id(value)] = "tensor", value.detach().to("cpu", copy=True), value.is_cpu
            elif kind is np.ndarray or issubclass(kind, np.generic):
                known[id(value)] = "numpy", torch.from_numpy(np.array(value)), kind is np.ndarray
        if kind in (list, tuple, deque, dict):
            items = [pack(item, known) for item in ([*value, *value.values()] if kind is dict else value)]
            if all(item is not UNPACKABLE for item in items):
                known[id(value)] = kind.__name__, items, getattr(value, "maxlen", None)
    return known[id(value)]


def unpack(packed: Packed, objects: Mapping[str, object], device: torch.device, known: dict[int, Any]) -> Any:
    """Rebuild a packed value. An item of the kind "path" refers to one of `objects`."""
    if not isinstance(packed, tuple):
        return packed
    if id(packed) not in known:
        kind, content, detail = packed
        value: Any
        if kind == "path":
            value = objects.get(content)
        elif kind == "tensor":
            value = content.to("cpu" if detail else device, copy=True)
        elif kind == "numpy":
            value = content.numpy().copy() if detail else content.numpy()[()]
        else:
            value = [unpack(item, objects, device, known) for item in content]
            if kind == "dict":
                value = dict(zip(value[: len(value) // 2], value[len(value) // 2 :], strict=True))
            elif kind != "list":
                value = deque(value, detail) if kind == "deque" else tuple(value)
        known[id(packed)] = value
    return known[id(packed)]
