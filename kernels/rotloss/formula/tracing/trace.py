"""From a function to its formula: trace it, and check that it treats every pair alike and on its own."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rotloss.formula import op
from rotloss.formula.gradients import gradient
from rotloss.formula.op import Row, Value
from rotloss.formula.program import Program, ancestry, record, substitute
from rotloss.formula.tracing.errors import Place
from rotloss.formula.tracing.memory import Memory, convert
from rotloss.formula.tracing.parameters import Options, rebuild
from rotloss.formula.tracing.sizes import Sizes
from rotloss.formula.tracing.symbols import Source, Symbol, Usage, read_tensors
from rotloss.formula.tracing.tracer import Tracer

MOST_STEPS = 20_000
_BOX = (50.0, 40.0, 30.0, 12.0, 0.3)
_CORNERS = (10.0, 20.0, 14.0, 45.0, 52.0, 41.0, 48.0, 16.0)


class Signature(NamedTuple):
    """What a trace is made for, but for the values of the numbers."""

    options: Options
    dtype: op.DType
    widths: tuple[int, ...]  # of pred, target and, if there is one, anchor
    device: torch.device


class Recorded:
    """A formula that repeats a recorded value and its gradient on any inputs."""

    finite = False

    def __init__(self, name: str, inputs: Row, outputs: Row) -> None:
        self.__name__ = re.sub(r"\W", "_", name, flags=re.ASCII)  # a GPU kernel takes this name
        self._inputs, self._outputs = inputs, outputs

    def __call__(self, pred: Row, target: Row, anchor: Row | None, *parameters: Value) -> Value:
        inputs = zip(self._inputs, [*pred, *target, *(anchor or ()), *parameters], strict=True)
        value, *grads = substitute(self._outputs, dict(inputs))
        return op.with_grads(value, pred, grads)


# Equal programs share one formula, and so one compiled kernel.
_FORMULAS: dict[tuple[str, tuple[int, ...], Program], Recorded] = {}


class Trace(NamedTuple):
    formula: Recorded
    sources: list[Source]
    guards: list[Source]
    tensors: list[Tensor]  # from outside the function; their elements follow the numbers of the call
    sizes: Sizes

    def parameters(self, numbers: tuple[float, ...], guarded: bool = True) -> tuple[float, ...] | None:
        """The kernel's parameters for a call, or None if this trace does not hold for it."""
        if self.tensors:
            numbers += read_tensors(self.tensors)
        for guard in self.guards if guarded else ():
            if not guard(numbers):
                return None
        return tuple([float(source(numbers)) for source in self.sources])


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _definition(function: Any) -> Place:
    inner = inspect.unwrap(getattr(function, "func", getattr(function, "forward", function)))
    code = getattr(inner, "__code__", None)
    return Place(name_of(function), *((code.co_filename, code.co_firstlineno) if code else ("", 0)))


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """A first call may come under no_grad, autocast or another tracer, or from inside an operator."""
    keys = torch._C.DispatchKey
    with (
        np.errstate(all="ignore"),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.jit.optimized_execution(False),
        torch._C._DisableAutocast(),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch._C._EnableTorchFunction(),
    ):
        yield


def _mixing(tracer: Tracer, outputs: Row, pair_of: dict[Value, int]) -> Place | None:
    """The first operation that joins two pairs on the way to the outputs."""
    pairs: dict[Value, frozenset[int]] = {}
    for value in ancestry(outputs):
        own = frozenset([pair_of[value]] if value in pair_of else [])
        pairs[value] = own.union(*(pairs[operand] for operand in value.operands))
    return next(
        (place for place, values in tracer.log if any(len(pairs.get(x, ())) > 1 for x in values)), None
    )


def _number(plain: set[int], usage: Usage, at: int, kind: type) -> Any:
    value = kind(usage.numbers[at])
    return value if at in plain else Symbol(value, lambda numbers: kind(numbers[at]), frozenset([at]), usage)


def _prepare(
    function: Callable[..., Any], call: Signature, plain: set[int], autograd: bool, pairs: int, usage: Usage
) -> tuple[list[Tensor], Callable[..., Tensor]]:
    """For `Sizes`. The boxes are well apart, so that little cancels and rounding stays small."""
    options = {"dtype": getattr(torch, call.dtype), "device": call.device}
    boxes = [
        (torch.tensor(_BOX if width == 5 else _CORNERS, **options) * (1 + i / 4)).repeat(pairs, 1)
        for i, width in enumerate(call.widths)
    ]
    boxes[0] = boxes[0].requires_grad_().clone() if autograd else boxes[0]
    keywords = rebuild(call.options, partial(_number, plain, usage), partial(_small_tensor, call, usage))
    keywords |= dict(zip(["anchor"], boxes[2:], strict=False))
    return boxes, lambda pred, target, *_: function(pred, target, **keywords)


def _small_tensor(
    call: Signature, usage: Usage, places: list[int], shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    numbers = [usage.numbers[at] for at in places]
    return torch.tensor(numbers, dtype=torch.float64).to(call.device, dtype).view(shape)


def _run(
    function: Callable[..., Any],
    call: Signature,
    memory: Memory,
    plain: set[int],
    pairs: int,
) -> list[tuple[Row, Row, Row]]:
    """For each pair: its inputs, the parameters that it uses, and its value and gradient."""
    tracer, place = Tracer(memory, pairs), _definition(function)

    def tensor_of(sample: Tensor, values: Any, differentiable: bool = False) -> Tensor:
        memory.adopt(tensor := sample.to(call.device).requires_grad_(differentiable).clone())
        memory.write(tensor, values, differentiable)
        return tensor

    boxes = [
        np.array(op.inputs(pairs * width, call.dtype), object).reshape(pairs, width) for width in call.widths
    ]
    tensors = []
    for i, values in enumerate(boxes):
        steps = torch.arange(values.size, dtype=getattr(torch, call.dtype), device="cpu").view(values.shape)
        sample = (
            steps.new_tensor(_BOX if values.shape[1] == 5 else _CORNERS) + (steps + 7 * i + pairs).sin() / 4
        )
        tensors.append(tensor_of(sample, values, differentiable=i == 0))

    def small_tensor(places: list[int], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        values = [memory.parameter(lambda numbers, at=at: numbers[at]) for at in places]  # type: ignore[misc]
        return tensor_of(_small_tensor(call, memory.usage, places, shape, dtype), values)

    keywords = rebuild(call.options, partial(_number, plain, memory.usage), small_tensor)
    keywords |= dict(zip(["anchor"], tensors[2:], strict=False))
    out = tracer.run(lambda: function(*tensors[:2], **keywords))
    if not isinstance(out, Tensor):
        raise place.refusal(f"it returns a {type(out).__name__}, not a tensor with one value a pair")
    tracer.calling = place.operation
    tracer.check_gradient(out)
    outputs = [convert(value, call.dtype) for value in tracer.read(out).flat]

    rows = [[value for box in boxes for value in box[i]] for i in range(pairs)]
    if mixing := _mixing(tracer, outputs, {value: i for i, row in enumerate(rows) for value in row}):
        raise mixing.refusal(
            "it mixes different pairs; return one value a pair, and leave the mean to rotloss"
        )
    if out.shape not in ((pairs,), (pairs, 1)):
        raise place.refusal(f"it returns shape {tuple(out.shape)} for {pairs} pairs, not one value a pair")
    results: list[tuple[Row, Row, Row]] = []
    for row, value in zip(rows, outputs, strict=True):
        recorded = [value, *gradient(value, row[: call.widths[0]])]
        used = [x for x in ancestry(recorded, stop=row) if x.name == "input"]
        if not memory.sources.keys() >= set(used):
            raise place.refusal("the value of one pair comes from another")
        results.append((row, used, recorded))
    return results


def _trace(
    function: Callable[..., Any], call: Signature, numbers: tuple[float, ...], plain: set[int], lift: bool
) -> Trace:
    """The numbers at the positions in `plain` are passed as they are, and the others as symbols."""
    versions = set()
    for pairs in (3, 2):
        usage = Usage(numbers, salt=pairs)
        memory = Memory(call.dtype, usage, lift or bool(plain))
        results = _run(function, call, memory, plain, pairs)
        if usage.lost() or (usage.pinned and not lift):
            return _trace(function, call, numbers, plain | usage.lost(), True)
        known = numbers + read_tensors(usage.tensors)
        for row, used, recorded in results:
            program = record([*row, *used], recorded)
            versions.add((program, repr([memory.sources[x](known) for x in used])))
    if len(versions) > 1:
        reason = (
            "the value of a pair depends on the number of pairs, on its place among them or on earlier calls"
        )
        raise _definition(function).refusal(reason)
    if len(program.steps) > MOST_STEPS:
        raise _definition(function).refusal(f"it has over {MOST_STEPS:,} operations a pair")
    pinned = [*usage.pinned, *(lambda numbers, at=at: numbers[at] for at in plain)]
    values = [source(known) for source in pinned]
    guards = [lambda numbers: [source(numbers) for source in pinned] == values] if pinned else []
    formula = Recorded(name_of(function), [*row, *used], recorded)
    formula = _FORMULAS.setdefault((formula.__name__, call.widths, program), formula)
    sizes = Sizes(partial(_prepare, function, call, plain, usage.autograd), numbers, _definition(function))
    return Trace(formula, [memory.sources[x] for x in used], [*guards, *usage.guards], usage.tensors, sizes)


def trace(function: Callable[..., Any], call: Signature, numbers: tuple[float, ...], lift: bool) -> Trace:
    """If `lift`, the function's constants become parameters, so that new ones compile nothing."""
    with plain_pytorch():
        try:
            return _trace(function, call, numbers, set(), lift)
        except Exception:  # a symbol does not pass everywhere that a number does
            if not numbers:
                raise
        return _trace(function, call, numbers, set(range(len(numbers))), lift)
