"""Turn a finished tape into the formula of its kernel.

The tape is traced on three sample pairs and on two more. All five pairs must give the same formula.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rotloss import torch_internals
from rotloss.formula import op
from rotloss.formula.op import Row, Value
from rotloss.formula.program import Program, ancestry, record
from rotloss.formula.tracing.errors import MIXES_PAIRS, USES_BATCH_SIZE, Place
from rotloss.formula.tracing.inline import inlined
from rotloss.formula.tracing.integers import NeedsConstant
from rotloss.formula.tracing.memory import (
    LARGEST_WHOLE_FLOAT,
    MOST_ELEMENTS,
    Memory,
    convert,
    each,
    is_integer,
)
from rotloss.formula.tracing.tracer import Tracer
from rotloss.fusing import functions
from rotloss.fusing.functions import BuiltIn
from rotloss.fusing.replay import Run, steps_needed
from rotloss.fusing.samples import Samples, leaves
from rotloss.fusing.tape import Action, Meta, Node, Step

MOST_OPERATIONS = 100_000  # Per pair.

# A number of the run, or one of its input tensors, by position.
Source = tuple[Literal["number", "input"], int]


class Output(NamedTuple):
    """Numbers that the kernel computes for each pair."""

    kind: Literal["result", "operand", "mask"]
    tensor: int  # Its index on the tape. For a mask, the position of the step that applied it.
    step: int | None = None  # For an operand, the position of the reduction that reads it.


class Split:
    """The division of a tape into the part that the kernel computes and the part that PyTorch computes."""

    def __init__(self, node: Node, results: tuple[int, ...]) -> None:
        self.steps, self.metas, self.results = node.steps(), node.metas, results
        totals = [i for i in results if self.metas[i].axis is None]
        self.after = steps_needed(self.steps, self.metas, totals, after_kernel=True)
        ending = self.metas[results[0]].ending if len(results) == 1 else None
        # A result that is a sum or a mean of per-pair terms is folded: the kernel computes those terms.
        self.folded = ending if ending != "other" else None
        self.outputs = [Output("result", i) for i in dict.fromkeys(results) if i not in totals or self.folded]
        if not self.folded:
            self.outputs += self._operands_of_reductions()
        selections = {self.metas[output.tensor].selection for output in self.outputs}
        self.outputs += [Output("mask", selection) for selection in sorted(filter(None, selections))]
        self.inputs = [step for step in self.steps if step.action is Action.INPUT]
        written = {storage for step in self.steps for storage in step.writes}
        self.changed = [step for step in self.inputs if self.meta_of(step).storage in written]

    def _operands_of_reductions(self) -> list[Output]:
        return [
            Output("operand", i, step.position)
            for step in self.after
            if step.action is Action.REDUCE
            for i in dict.fromkeys(step.read)
            if self.metas[i].axis is not None
        ]

    def meta_of(self, step: Step) -> Meta:
        return self.metas[step.outputs[0]]


class Trace(NamedTuple):
    """The formula for one pair."""

    inputs: dict[int, Row]  # By position. Those that are not here are compiled in, or not read.
    numbers: dict[int, Value]  # The numbers that vary, by position.
    outputs: list[Row]
    moved_by: list[set[int]]  # For each output, the inputs to which autograd would send a gradient.
    whole_numbers: list[int]  # The positions of the numbers that integer tensors meet.


class _Pin(Exception):
    """Some sources must be compiled in, and the tape traced again."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.sources = set(sources)


class _TracedSamples(Samples):
    def __init__(self, pairs: int, dtype: op.DType, split: Split, run: Run, variable: set[Source]) -> None:
        super().__init__(pairs)
        self.memory = Memory(dtype)
        self.tracer = Tracer(self.memory, pairs)
        self._split, self._run, self._variable = split, run, variable
        self.inputs: dict[int, Any] = {}  # Arrays with one row per pair.
        self.numbers: dict[int, Value] = {}
        self.whole_numbers: list[int] = []
        self.outputs: dict[Output, Any] = {}
        self.moved_by: dict[Output, set[int]] = {}
        self.pair_of: dict[Value, int] = {}
        self._shared: dict[Value, Source] = {}
        self._input_nodes: dict[Any, int] = {}  # By their nodes in autograd's graph.
        self._terms: dict[int, Tensor] = {}  # The per-pair terms of the totals that are folded.
        self._large: set[int] = set()

    def trace(self) -> None:
        split, tracer = self._split, self.tracer
        for step in split.steps:
            tracer.place = step.place
            try:
                self._trace_step(step)
            except _Pin:
                raise
            except Exception as error:
                self._refuse(step.place, tracer.failure or error)
        for output in split.outputs:
            if output.kind == "mask":
                self._capture(output, self.masks[output.tensor], 0)
            elif output.kind == "result":
                tensor = self._terms.get(output.tensor, self.tensors[output.tensor])
                self._capture(output, tensor, split.metas[output.tensor].axis or 0)

    def _refuse(self, place: Place, error: Exception) -> None:
        if isinstance(error, NeedsConstant):
            inputs = [x for x in ancestry(error.values) if x.name == "input"]
            if inputs and all(x in self._shared for x in inputs):
                raise _Pin(self._shared[x] for x in inputs)
        if not isinstance(error, NotImplementedError) and self.memory.tokens:  # A token may be out of range.
            raise _Pin(self._shared[x] for x in self.memory.tokens.values())
        raise place.refusal(str(error)) from None

    def _trace_step(self, step: Step) -> None:
        if step.action is Action.INPUT:
            return self._add_input(step)
        if step.action is Action.QUERY:
            return None
        if not self._large.isdisjoint(step.read):
            raise NotImplementedError(
                f"it reads a tensor of over {MOST_ELEMENTS} numbers that all pairs share"
            )
        if step.action in (Action.REDUCE, Action.FINISH):
            self._trace_total(step)
            self.memory.tokens = {}
            result = self.run(step, self._run.numbers)
        else:
            result = self._traced(step)
            self._compare_masks(step)
        self.tensors.update(zip(step.outputs, leaves(result), strict=True))
        return None

    def _add_input(self, step: Step) -> None:
        meta, memory = self._split.meta_of(step), self.memory
        sample = self.tensors[step.outputs[0]] = self.sample_of(step, self._run.inputs[step.input])
        self._input_nodes[sample.grad_fn] = step.input
        rows = self.pairs if step.has_size else 1
        if sample.numel() > MOST_ELEMENTS * rows:
            if step.has_size:
                raise NotImplementedError(f"it has over {MOST_ELEMENTS} numbers per pair")
            self._large.add(step.outputs[0])
        elif step.has_size or ("input", step.input) in self._variable:
            values = np.array(op.inputs(sample.numel(), memory.dtype), object).reshape(rows, -1)
            memory.write(sample, values, meta.requires_grad)
            self.inputs[step.input] = np.broadcast_to(values, (self.pairs, values.shape[1]))
            if step.has_size:
                self.pair_of |= {value: pair for pair, row in enumerate(values) for value in row}
            else:
                self._shared |= dict.fromkeys(values.flat, ("input", step.input))

    def _traced(self, step: Step) -> Any:
        """Run a step under the tracer, with a token in the place of each number that varies."""
        memory, numbers = self.memory, list(self._run.numbers)
        metas = [self._split.metas[i] for i in (*step.read, *step.outputs)]
        is_whole = not any(meta.dtype.is_floating_point for meta in metas)
        memory.tokens, memory.claimed = {}, set()
        for count, position in enumerate(p for p in step.numbers if ("number", p) in self._variable):
            number, mark = numbers[position], (count + 1) * self.pairs
            if type(number) is int and is_whole:
                if abs(number) > LARGEST_WHOLE_FLOAT:
                    raise _Pin([("number", position)])
                numbers[position] = 1_000_003 + mark
                self.whole_numbers.append(position)
            else:
                numbers[position] = (number if 1e-30 < abs(number) < 1e30 else 1e-30) * (
                    1 + mark * 1.2345678e-7
                )
            (value,) = op.inputs(1, memory.dtype)
            self.numbers[position] = memory.tokens[numbers[position]] = value
            self._shared[value] = "number", position
        with self.tracer:
            result = self.run(step, numbers)
        if self.tracer.failure:
            raise self.tracer.failure
        if lost := [value for token, value in memory.tokens.items() if token not in memory.claimed]:
            raise _Pin(self._shared[value] for value in lost)
        return result

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Handle the calls in which PyTorch copies numbers without its dispatcher."""
        name, memory = functions.traits(function).name, self.memory
        if name == "setitem" and memory.is_token(args[2]):
            args[2] = args[0].new_full((), args[2])
        if name not in functions.FROM_DATA:
            return function(*args, **kwargs)
        data = (*args, *kwargs.values())[name == "new_tensor"]
        if isinstance(data, Tensor):
            return function(*args, **kwargs)
        with torch_internals.DisableTorchDispatch():
            out, items = function(*args, **kwargs), torch_internals.tree_leaves(data)
            if any(isinstance(item, Tensor) or memory.is_token(item) for item in items):
                values = [
                    op.detach(value) if isinstance(item, Tensor) else value
                    for item in items
                    for value in (
                        memory.read(item).flat if isinstance(item, Tensor) else [self._item(out, item)]
                    )
                ]
                self.tracer.store(out, values, differentiable=False)
        return out

    def _item(self, tensor: Tensor, number: float) -> Value:
        if is_integer(tensor) and type(number) is float and self.memory.is_token(number):
            raise NeedsConstant("it rounds a number", self.memory.tokens[number])
        return self.memory.number_for(tensor, number)

    def built_in(self, loss: BuiltIn, pred: Tensor, target: Tensor, anchor: Any, *numbers: float) -> Tensor:
        out, tracer = super().built_in(loss, pred, target, anchor), self.tracer
        with torch_internals.DisableTorchDispatch():
            dtype = self.memory.dtype_of(out)
            parameters = [self.memory.number(number, dtype) for number in numbers]
            boxes = [
                each(lambda x: convert(x, dtype), tracer.read(box)) for box in leaves((pred, target, anchor))
            ]
            boxes = [np.broadcast_to(box, (*out.shape, box.shape[-1])) for box in boxes]
            values = [
                inlined(loss.formula, loss.options, [list(box[at]) for box in boxes], parameters)
                for at in np.ndindex(out.shape)
            ]
            tracer.store(out, values, tracer.differentiable(out))
        return out

    def _compare_masks(self, step: Step) -> None:
        masks = [self.masks[selection] for selection in step.selections]
        if step.action is Action.PUT:
            masks.append(self.tensors[step.operands[1]])
        if len(masks) < 2:
            return
        rows = [list(self.memory.read(mask).flat) for mask in masks]
        values = [value for row in rows for value in row]
        inputs = [x for x in ancestry(values) if x.name == "input"]
        positions = record(inputs, values).outputs
        if positions != positions[: len(rows[0])] * len(rows):
            reason = "it combines items that different masks selected. Use one mask, or torch.where"
            numbers = [x for x in inputs if self._shared.get(x, ("",))[0] == "number"]
            raise NeedsConstant(reason, *numbers)

    def _trace_total(self, step: Step) -> None:
        """Note the operands of a reduction or, if the total is folded, compute its per-pair terms."""
        split = self._split
        with torch.set_grad_enabled(step.call[1]):
            for output in split.outputs:
                if output.step == step.position:
                    self._capture(output, self.tensors[output.tensor], split.metas[output.tensor].axis or 0)
            if not split.folded or step not in split.after:
                return
            if step.action is Action.FINISH:
                tensors, self.tensors = self.tensors, self.tensors | self._terms
                self._terms[step.outputs[0]] = self._traced(step)
                self.tensors = tensors
                return
            with self.tracer:
                x = self.tensors[step.read[0]].movedim(split.metas[step.read[0]].axis or 0, 0)
                if len(x) > self.pairs and not step.selections and self._starts_with_two_pairs(x):
                    x = x.unflatten(0, (-1, self.pairs)).transpose(0, 1)
                for selection in step.selections:
                    mask = self.masks[selection]
                    x = torch.where(mask[:, None], x.reshape(len(mask), -1), 0)
                x = x.reshape(self.pairs, -1).to(split.meta_of(step).dtype)
                is_mean = functions.traits(step.call[0]).name == "mean"
                self._terms[step.outputs[0]] = x.mean(1) if is_mean else x.sum(1)

    def _starts_with_two_pairs(self, x: Tensor) -> bool:
        """Return whether the rows run through the pairs several times, as those of `torch.cat([a, b])` do."""
        with torch_internals.DisableTorchDispatch():
            first_rows = self.memory.read(x)[:2].flat
        return len({self.pair_of[value] for value in ancestry(first_rows) if value in self.pair_of}) > 1

    def _capture(self, output: Output, tensor: Tensor, axis: int) -> None:
        values = each(lambda x: convert(x, self.memory.dtype), self.tracer.read(tensor))
        self.outputs[output] = np.moveaxis(values, axis, 0).reshape(self.pairs, -1)
        nodes, pending = set(), [tensor.grad_fn] if torch.is_grad_enabled() else []
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [parent for parent, _ in node.next_functions]
        self.moved_by[output] = {self._input_nodes[node] for node in nodes if node in self._input_nodes}

    def formula(self, pair: int) -> tuple[Row, list[Row]]:
        """Return the inputs and the outputs of one pair."""
        inputs = [value for rows in self.inputs.values() for value in rows[pair]]
        return [*inputs, *self.numbers.values()], [list(self.outputs[x][pair]) for x in self._split.outputs]

    def first_mixing(self) -> Place | None:
        """Return the first operation that joins two pairs on the way to the outputs."""
        pairs: dict[Value, frozenset[int]] = {}
        for value in ancestry(value for rows in self.outputs.values() for value in rows.flat):
            own = frozenset([self.pair_of[value]] if value in self.pair_of else [])
            pairs[value] = own.union(*(pairs[operand] for operand in value.operands))
        log = self.tracer.log
        return next((place for place, values in log if any(len(pairs.get(x, ())) > 1 for x in values)), None)


def _program(samples: _TracedSamples, pair: int, place: Place) -> Program:
    inputs, outputs = samples.formula(pair)
    program = record(inputs, [value for row in outputs for value in row])
    if any(step.name == "input" for step in program.steps[len(inputs) :]):
        if mixing := samples.first_mixing():
            raise mixing.refusal(MIXES_PAIRS)
        raise place.refusal("the value of one pair comes from another")
    if len(program.steps) > MOST_OPERATIONS:
        raise place.refusal(f"it has over {MOST_OPERATIONS:,} operations per pair")
    return program


def _trace(split: Split, run: Run, dtype: op.DType, variable: set[Source], place: Place) -> Trace:
    programs, hidden_sizes = set(), []
    for pairs in (3, 2):
        samples = _TracedSamples(pairs, dtype, split, run, variable)
        samples.trace()
        for index, tensor in samples.tensors.items():  # A pinned mask or count may have changed a shape.
            if tensor.shape != split.metas[index].shape_for(samples.count):
                raise place.refusal("the shape of one of its tensors has changed with the value of another")
        programs |= {_program(samples, pair, place) for pair in range(pairs)}
        hidden_sizes.append(set(samples.tracer.hidden_sizes))
    for where, _ in hidden_sizes[0] ^ hidden_sizes[1]:
        raise where.refusal(USES_BATCH_SIZE)
    if len(programs) > 1:
        if samples.numbers:  # PyTorch may have computed with a token.
            raise _Pin(("number", position) for position in samples.numbers)
        raise place.refusal(USES_BATCH_SIZE)
    inputs: dict[int, Row] = {position: list(rows[0]) for position, rows in samples.inputs.items()}
    moved_by = [samples.moved_by[output] for output in split.outputs]
    return Trace(inputs, samples.numbers, samples.formula(0)[1], moved_by, samples.whole_numbers)


def trace(split: Split, run: Run, dtype: op.DType, varying: Sequence[int], place: Place) -> Trace:
    """Trace a tape. The numbers at the positions in `varying` become parameters, where that is possible."""
    variable: set[Source] = {("number", position) for position in varying}
    variable |= {("input", step.input) for step in split.inputs}
    with torch_internals.plain_pytorch(), np.errstate(all="ignore"):
        while True:
            try:
                return _trace(split, run, dtype, variable, place)
            except _Pin as pin:
                variable -= pin.sources
