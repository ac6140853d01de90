"""Make Triton's interpreter several times faster.

The interpreter has two layers. Triton's front end checks and promotes the types of an operation, and
turns it into calls to a *builder*, which does the arithmetic in NumPy. The front end takes most of the
time, but it sees only types and never values. Its calls are therefore recorded once for each combination
of types, and replayed after that. This is done for single operations and for whole emitted programs.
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
    name: str
    arguments: tuple[Any, ...]
    result: Any


@contextmanager
def _builder_calls() -> Iterator[list[_BuilderCall]]:
    """List the calls that the builder gets meanwhile and that return data. This can be nested."""
    builder, calls = interpreter.interpreter_builder, []

    def listed(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        result = method(*arguments)
        if isinstance(result, interpreter.TensorHandle):
            calls.append(_BuilderCall(name, arguments, result))
        return result

    before = vars(builder)
    names = [name for name in vars(type(builder)) if name.startswith(("create_", "get_"))]
    builder.__dict__ = before | {name: partial(listed, name, getattr(builder, name)) for name in names}
    try:
        yield calls
    finally:
        builder.__dict__ = before


class _Recording(NamedTuple):
    """The calls of one operation.

    Positions index the operands' data, then `constants`, then the result of each step.
    """

    constants: list[Any]
    steps: list[tuple[str, list[int]]]  # the name of a builder method and the positions of its arguments
    results: list[tuple[dict[str, Any], int]]  # the type and shape of each resulting tensor, and its position
    returns_tuple: bool


def _with_data(attributes: dict[str, Any], handle: Any) -> Any:
    """Return a tensor with the attributes of another. This is much faster than Triton's constructor."""
    tensor = object.__new__(tl.tensor)
    tensor.__dict__ = {**attributes, "handle": handle}
    return tensor


def _calls_to_replay(
    calls: list[_BuilderCall], operands: list[Any], results: list[Any]
) -> list[_BuilderCall]:
    """Leave out the calls that give constants, and those that nothing reads, such as tests for overflow."""
    variable = set(map(id, operands))
    for call in calls:
        if variable.intersection(map(id, call.arguments)):
            variable.add(id(call.result))
    needed, kept = variable.intersection(map(id, results)), []
    for call in reversed(calls):
        if id(call.result) in needed:
            kept.append(call)
            needed.remove(id(call.result))
            needed |= variable.intersection(map(id, call.arguments))
    return kept[::-1]


def _record(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Recording:
    operands: list[Any] = []

    def distinct(value: Any) -> Any:
        """Copy a tensor, so that the recording of `x * x` also serves for `x * y`."""
        if not isinstance(value, tl.tensor):
            return value
        operands.append(copy.copy(value.handle))
        return _with_data(vars(value), operands[-1])

    with _builder_calls() as all_calls:
        result = function(*map(distinct, arguments), **{name: distinct(x) for name, x in keywords.items()})
    tensors = result if isinstance(result, tuple) else (result,)
    handles = [tensor.handle for tensor in tensors]
    calls = _calls_to_replay(all_calls, operands, handles)
    computed = [call.result for call in calls]
    variable = set(map(id, [*operands, *computed]))
    used = [*handles, *(x for call in calls for x in call.arguments)]
    constants = [x for x in used if id(x) not in variable]
    position = {id(value): i for i, value in enumerate([*operands, *constants, *computed])}
    return _Recording(
        constants,
        [(call.name, [position[id(x)] for x in call.arguments]) for call in calls],
        [(vars(tensor) | {"handle": None}, position[id(tensor.handle)]) for tensor in tensors],
        isinstance(result, tuple),
    )


def _replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of tensors that has no side effects, and whose steps depend only on their types."""
    builder = interpreter.interpreter_builder
    recordings: dict[tuple[str, ...], _Recording] = {}

    def operation(*arguments: Any, **keywords: Any) -> Any:
        if "_semantic" in keywords:  # The caller is another built-in, which may be being recorded.
            return function(*arguments, **keywords)
        types, values = [*keywords], []
        for argument in (*arguments, *keywords.values()):
            if type(argument) is tl.tensor:
                types.append(argument.type.name)
                values.append(argument.handle)
            else:
                types.append(repr(argument))
        key = tuple(types)
        if key not in recordings:
            recordings[key] = _record(function, arguments, keywords)
        constants, steps, results, returns_tuple = recordings[key]
        values += constants
        value_at = values.__getitem__
        for name, positions in steps:
            values.append(getattr(builder, name)(*map(value_at, positions)))
        if returns_tuple:
            return tuple([_with_data(attributes, values[position]) for attributes, position in results])
        attributes, position = results[0]
        return _with_data(attributes, values[position])

    return operation


def _prepare_language_once() -> None:
    """Stop the interpreter from patching the whole language again at each call of a Triton function."""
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


def _skip_size_assertions() -> None:
    """Remove the interpreter's assertion that its own arithmetic has not widened the type of a new array."""
    interpreter.TensorHandle.__post_init__ = lambda handle: None


def _replay_whole_programs() -> None:
    """Replay each program as one large operation.

    A program has no branches, so the interpreter need not rewrite it.
    """
    rewrite = interpreter.InterpretedFunction.rewrite

    @cache
    def replayed(program: Callable[..., Any]) -> Callable[..., Any]:
        operation = _replayed(lambda *inputs: program(inputs))
        return lambda inputs: operation(*inputs)

    interpreter.InterpretedFunction.rewrite = lambda function: (
        replayed(function.fn) if function.fn.__module__ == emit.__name__ else rewrite(function)
    )


def _ignore_nan_in_extrema() -> None:
    """Make `tl.minimum` and `tl.maximum` ignore a NaN, as they do on a GPU but not in Triton 3.6's
    interpreter.
    """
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
    _skip_size_assertions()
    _replay_whole_programs()
