"""One call of a fused function: record it, find its kernel, and carry out its effects on real tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, torch_internals
from rotloss.formula.tracing.errors import FuseError, Place
from rotloss.fusing.batches import Batch, batch_of
from rotloss.fusing.calling import Rest
from rotloss.fusing.kernels import Program, Programs
from rotloss.fusing.purity import Proof, prove
from rotloss.fusing.recorder import Recorder
from rotloss.fusing.replay import Run
from rotloss.fusing.results import Recording, compute
from rotloss.fusing.standin import StandIn
from rotloss.fusing.tape import Action, Node, Ref
from rotloss.fusing.tracing import Split
from rotloss.fusing.tree import Explorer, Tree

_LEAVES = (Ref, Tensor, int, float, str)


def _refilled(sequence: Any, items: Iterator[StandIn]) -> Any:
    """Return a list, a tuple or a named tuple like `sequence`, which holds the next items."""
    return getattr(sequence, "_make", type(sequence))([next(items) for _ in sequence])


def _stand_ins(recorder: Recorder, args: Any, kwargs: Any, batch: Batch) -> tuple[list[Any], dict[str, Any]]:
    def argument(name: str, value: Any) -> Any:
        if not batch.has_rows(name, value):
            return value
        if batch.is_anchor(name, value):
            return recorder.box(value, (5,), batch.dtype)
        return recorder.argument(value, batch.flat_shape(value))

    boxes = list(map(recorder.box, batch.boxes, batch.box_shapes, map(batch.dtype_of, batch.boxes)))
    if not isinstance(args[0], Tensor) or not isinstance(args[1], Tensor):
        items = iter(boxes)
        boxes = [next(items) if isinstance(x, Tensor) else _refilled(x, items) for x in args[:2]]
    if len(args) == 2 and not kwargs:
        return boxes, kwargs
    boxes += [argument("", value) for value in args[2:]]
    return boxes, {name: argument(name, value) for name, value in kwargs.items()}


def _leaves(recorder: Recorder, result: Any, place: Place) -> tuple[list[Any], Any]:
    """Return the items of a result, with a `Ref` for each stand-in, and how they are nested."""
    if type(result) is StandIn:
        return [recorder.ref_of(result)], None
    leaves, structure = torch_internals.tree_flatten(result)
    leaves = [recorder.ref_of(x) if type(x) is StandIn else x for x in leaves]
    for leaf in leaves:
        if not isinstance(leaf, _LEAVES) and (leaf is not None or result is None):
            kind = "None" if leaf is None else f"a {type(leaf).__name__}"
            raise place.refusal(f"it returns {kind}. Return a tensor, or a tuple or a dict of tensors")
    return leaves, structure


def _program_at(node: Node, recorder: Recorder, results: tuple[int, ...], place: Place) -> Program:
    key = (recorder.dtype, results)
    programs = node.programs.get(key) or node.programs.setdefault(key, Programs(node, results))
    program = programs.find(recorder.run, recorder.dtype, place)
    recorder.node = node
    return program


def _find_program(recorder: Recorder, results: tuple[int, ...], place: Place) -> Program:
    try:
        return _program_at(recorder.node, recorder, results, place)
    except FuseError as error:
        explorer = Explorer(recorder.tree, recorder.run)
        return explorer.reread(recorder.node, error, lambda node: _program_at(node, recorder, results, place))


def _address_range(tensor: Tensor) -> tuple[int, int]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.itemsize


def _check_no_alias(inputs: list[Tensor], changed: int, place: Place) -> None:
    """Refuse a change to an input that shares memory with another, which the tape cannot represent."""
    first, last = _address_range(inputs[changed])
    for other in inputs[:changed] + inputs[changed + 1 :]:
        start, stop = _address_range(other)
        if first < stop and start < last:
            raise place.refusal("it changes an argument that shares memory with another. Clone that first")


def _write_back(run: Run, split: Split, originals: list[Tensor]) -> None:
    """Change the caller's tensors as the function has changed its arguments."""
    for step, original in zip(split.changed, originals, strict=True):
        (changed,) = run.evaluate(split.steps, split.metas, step.outputs)
        storage = split.meta_of(step).storage
        writers = [other for other in split.steps if storage in other.writes]
        is_recorded = any(x.call[1] and split.metas[x.operands[0]].requires_grad for x in writers)
        # PyTorch refuses to change a leaf or an expanded tensor. The function has then changed only a copy.
        with torch.set_grad_enabled(is_recorded), suppress(RuntimeError):
            original.copy_(changed.reshape(original.shape))


def _kind_of_call(
    args: Any, kwargs: Any, rest: Rest, batch: Batch
) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """Return all that a pure function can learn from its arguments, and the tensors among them.

    Return None if there is any argument but a per-pair tensor or an option.
    """
    kind: list[Any] = [batch.dtype, batch.device, len(batch.shape), *batch.box_shapes, *kwargs]
    kind += torch.is_grad_enabled(), torch.get_default_dtype(), args[0].requires_grad, args[1].requires_grad
    kind += args[0].dtype, args[1].dtype, rest.is_default, batch.rows == 1
    inputs = list(batch.boxes)
    for value in (*args[2:], *kwargs.values()):
        if batch.has_rows("", value):
            kind.append((value.shape[len(batch.shape) :], value.dtype, value.device, value.requires_grad))
            inputs.append(value)
        elif value is None or type(value) in (bool, str):
            kind.append(value)
        else:
            return None
    return tuple(kind), inputs


class Fused:
    """The tapes and the kernels of one function."""

    def __init__(self, function: Callable[..., Any], place: Place) -> None:
        self._place, self._tree = place, Tree()
        self._idle: dict[torch.device, list[Recorder]] = defaultdict(list)
        # A function that is proved to be pure is recorded once for each kind of call.
        self._may_be_pure = isinstance(function, FunctionType)
        self._repeatable: dict[Any, tuple[Proof, Recording, list[Any]]] = {}

    def __call__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, rest: Rest, batch: Batch, backend: Any
    ) -> Any:
        backend, call = backends.choose(backend, batch.boxes[0]), None
        if self._may_be_pure and args[0] is batch.boxes[0] and args[1] is batch.boxes[1]:
            call = _kind_of_call(args, kwargs, rest, batch)
            if call and (known := self._repeatable.get(call[0])) and known[0].holds():
                run = Run(call[1], known[2], {None: batch.rows})
                return compute(known[1], run, rest, batch, backend, self._place)
        proof = prove(function) if call else None

        idle = self._idle[batch.device]
        try:
            recorder = idle.pop()
        except IndexError:
            recorder = Recorder(self._tree, batch.device)
        recorder.begin(batch.rows, batch.dtype, len(batch.shape) != 1)
        try:
            recording = self._record(recorder, function, args, kwargs, batch)
            if recorder.has_merged_axes:
                self._check_merged_axes(recorder, recording.program, rest, batch)
            if call and proof and _is_repeatable(recorder, recording, len(call[1])):
                self._repeatable[call[0]] = proof, recording, recorder.numbers
            elif call:
                self._may_be_pure = False
            result = self._finish(recorder, recording, rest, batch, backend)
        except BaseException:
            recorder.abandon()
            raise
        recorder.end()
        idle.append(recorder)
        return result

    def trace(self, function: Callable[..., Any], pred: Tensor, target: Tensor, kwargs: Any) -> None:
        """Record and trace a call, so that it raises any `FuseError`, but compute nothing."""
        batch = batch_of(pred, target)
        recorder = Recorder(self._tree, batch.device)
        recorder.begin(batch.rows, batch.dtype)
        try:
            self._record(recorder, function, (pred, target), kwargs, batch)
        finally:
            recorder.abandon()

    def _record(self, recorder: Recorder, function: Any, args: Any, kwargs: Any, batch: Batch) -> Recording:
        # No variable may hold a stand-in afterwards, or it would count as stored by the function.
        place = self._place
        leaves, structure = _leaves(
            recorder, recorder.follow(function, *_stand_ins(recorder, args, kwargs, batch)), place
        )
        program = _find_program(recorder, tuple([x.index for x in leaves if type(x) is Ref]), place)
        return Recording(program, leaves, structure, args[0] is batch.boxes[0] and args[1] is batch.boxes[1])

    def _check_merged_axes(self, recorder: Recorder, program: Program, rest: Rest, batch: Batch) -> None:
        """Refuse a reduction whose meaning changes when the axes that number the pairs are merged."""
        reductions = [step for step in program.split.steps if step.action is Action.REDUCE]
        if not reductions:
            return
        differs = recorder.has_read_size or any(len(step.call) > 3 for step in reductions)
        if differs or (rest.is_default and not program.allows_axes(len(batch.shape), recorder.run)):
            raise self._place.refusal(
                "it reduces over the pairs itself, so pred must have exactly one axis for them. "
                "Reshape its inputs to one row per pair"
            )

    def _finish(
        self, recorder: Recorder, recording: Recording, rest: Rest, batch: Batch, backend: str
    ) -> Any:
        run, split, originals = recorder.run, recording.program.split, []
        for step in split.changed:
            _check_no_alias(run.inputs, step.input, self._place)
            originals.append(run.inputs[step.input])
            run.inputs[step.input] = originals[-1].clone()
        result = compute(recording, run, rest, batch, backend, self._place)
        recorder.fill_kept_tensors()
        if originals:
            _write_back(run, split, originals)
        return result


def _is_repeatable(recorder: Recorder, recording: Recording, arguments: int) -> bool:
    """Return whether a pure function's run stands for all with its kind of call, at any batch size."""
    split = recording.program.split
    if (
        recorder.has_read_size
        or recorder.has_called_pytorch
        or split.changed
        or len(split.inputs) != arguments
    ):
        return False
    has_real_result = any(isinstance(leaf, Tensor) for leaf in recording.leaves)
    return not has_real_result and all(step.has_size == (step.action is Action.INPUT) for step in split.steps)
