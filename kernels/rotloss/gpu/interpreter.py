"""Make Triton's interpreter several times faster.

The interpreter has two layers. Triton's front end checks and promotes the types of an operation, and
turns it into calls to a *builder*, which does the arithmetic in NumPy. The front end takes most of the
time, but it sees only types and never values. Its calls are therefore recorded once for each combination
of types, and replayed after that.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from rotloss.gpu import emit

# Only operations without side effects are replayed.
_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv floordiv mod neg invert and or xor lshift rshift "
    "lt le gt ge eq ne"
)
_METHODS = [*(f"__{name}__" for name in _OPERATORS.split()), "to"]
_FUNCTIONS = "abs cast div_rn exp2 floor fma full gather maximum minimum sqrt sqrt_rn where"


class _BuilderCall(NamedTuple):
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Any


@contextmanager
def _builder_calls() -> Iterator[list[_BuilderCall]]:
    """List the calls that the builder gets meanwhile and that return data."""
    builder, calls = interpreter.interpreter_builder, []

    def listed(method: Callable[..., Any], *arguments: Any) -> Any:
        result = method(*arguments)
        if isinstance(result, interpreter.TensorHandle):
            calls.append(_BuilderCall(method, arguments, result))
        return result

    names = [name for name in vars(type(builder)) if name.startswith(("create_", "get_"))]
    vars(builder).update({name: partial(listed, getattr(builder, name)) for name in names})
    try:
        yield calls
    finally:
        for name in names:
            delattr(builder, name)


class _Recording(NamedTuple):
    """Positions count through the operands' data, then `constants`, then the result of each step."""

    constants: list[Any]
    steps: list[tuple[Callable[..., Any], list[int]]]  # a builder method and the positions of its arguments
    result: int
    attributes: dict[str, Any]  # the type and shape of the resulting tensor


def _with_data(attributes: dict[str, Any], handle: Any) -> Any:
    """Return a tensor with the attributes of another. This is much faster than Triton's constructor."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**attributes, "handle": handle}
    return tensor


def _record(builtin: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Recording:
    operands: list[Any] = []

    def distinct(value: Any) -> Any:
        """Copy a tensor, so that the recording of `x * x` also serves for `x * y`."""
        if not isinstance(value, tl.tensor):
            return value
        operands.append(copy.copy(value.handle))
        return _with_data(vars(value), operands[-1])

    with _builder_calls() as all_calls:
        result = builtin(*map(distinct, arguments), **{name: distinct(x) for name, x in keywords.items()})
    # Calls that the result does not need are dropped, such as overflow tests that nothing reads.
    needed = {id(result.handle)}
    calls: list[_BuilderCall] = []
    for call in reversed(all_calls):
        if id(call.result) in needed:
            calls.insert(0, call)
            needed.remove(id(call.result))
            needed.update(map(id, call.arguments))
    constants = [x for call in calls for x in call.arguments if not isinstance(x, interpreter.TensorHandle)]
    values = [*operands, *constants, *(call.result for call in calls)]
    position = {id(value): i for i, value in enumerate(values)}
    steps = [(call.method, [position[id(x)] for x in call.arguments]) for call in calls]
    return _Recording(constants, steps, position[id(result.handle)], vars(result) | {"handle": None})


def _replayed(builtin: Callable[..., Any]) -> Callable[..., Any]:
    recordings: dict[tuple[str, ...], _Recording] = {}

    def operation(*arguments: Any, **keywords: Any) -> Any:
        if "_semantic" in keywords:  # another built-in is calling, perhaps while it is being recorded
            return builtin(*arguments, **keywords)
        types, values = [*keywords], []
        for argument in (*arguments, *keywords.values()):
            if type(argument) is tl.tensor:
                types.append(argument.type.name)
                values.append(argument.handle)
            else:
                types.append(repr(argument))
        key = tuple(types)
        if key not in recordings:
            recordings[key] = _record(builtin, arguments, keywords)
        constants, steps, result, attributes = recordings[key]
        values += constants
        for method, positions in steps:
            values.append(method(*map(values.__getitem__, positions)))
        return _with_data(attributes, values[result])

    return operation


def _prepare_language_once() -> None:
    """The interpreter otherwise patches the whole language again at each call of a Triton function."""
    patch_language = interpreter._patch_lang
    patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)


def _remember_numpy_dtypes() -> None:
    look_up, dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype: Any) -> Any:
        if dtype.name not in dtypes:
            dtypes[dtype.name] = look_up(dtype)
        return dtypes[dtype.name]

    interpreter._get_np_dtype = numpy_dtype


def _run_programs_as_written() -> None:
    """The interpreter rewrites each assignment to give a tensor, which those of a program already do."""
    rewrite = interpreter.InterpretedFunction.rewrite
    interpreter.InterpretedFunction.rewrite = lambda function: (
        function.fn if function.fn.__module__ == emit.__name__ else rewrite(function)
    )


def _ignore_nan_in_extrema() -> None:
    """On a GPU, `tl.minimum` and `tl.maximum` ignore a NaN. In the interpreter of Triton 3.6 they keep it."""
    builder = interpreter.InterpreterBuilder
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)


@cache
def accelerate() -> None:
    """Speed up the interpreter for the rest of this process, which can then no longer compile kernels.

    Results do not change, except that older versions of Triton now treat NaN as a GPU does.
    """
    _ignore_nan_in_extrema()
    _prepare_language_once()
    for owner, names in ((tl.tensor, _METHODS), (tl, _FUNCTIONS.split())):
        for name in names:
            setattr(owner, name, _replayed(getattr(owner, name)))
    _remember_numpy_dtypes()
    _run_programs_as_written()
