"""One call of a fused function: record it, find its kernel, and return what the function would have."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rotloss import backends, torch_internals
from rotloss.formula.tracing.errors import FuseError, Place
from rotloss.fusing.batches import Batch
from rotloss.fusing.calling import Rest, divisor_of
from rotloss.fusing.kernels import Launch, Program, Programs
from rotloss.fusing.recorder import Recorder
from rotloss.fusing.replay import Run
from rotloss.fusing.standin import StandIn
from rotloss.fusing.tape import Action, Meta, Node, Ref, Step
from rotloss.fusing.tracing import Output, Split
from rotloss.fusing.tree import Explorer, Tree
from rotloss.fusing.unfused import finish
from rotloss.tensors import needs_gradient

_PLAIN_RESULTS = (Tensor, int, float, str)


def _record(
    recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch
) -> tuple[list[Any], Any]:
    """Run the function. Return its result's leaves, with a `Ref` for each stand-in, and their structure."""

    def stand_in(name: str, value: Any) -> Any:
        if not batch.has_rows(name, value):
            return value
        if batch.is_anchor(name, value):
            return recorder.box(value, batch.flat_shape(value))
        return recorder.input(value, batch.flat_shape(value), "argument")

    boxes = [
        recorder.box(x, batch.flat_shape(x))
        if isinstance(x, Tensor)
        else type(x)([recorder.box(item, item.shape) for item in x])
        for x in args[:2]
    ]
    if len(args) > 2 or kwargs:
        boxes += [stand_in("", value) for value in args[2:]]
        kwargs = {name: stand_in(name, value) for name, value in kwargs.items()}
    result = recorder.follow(function, boxes, kwargs)
    if type(result) is StandIn:
        return [recorder.ref_of(result)], None
    leaves, structure = torch_internals.tree_flatten(result)
    return [recorder.ref_of(x) if type(x) is StandIn else x for x in leaves], structure


def _find_program(recorder: Recorder, results: tuple[int, ...], place: Place) -> Program:
    def program_of(node: Node) -> Program:
        key = (recorder.dtype, *results)
        programs = node.programs.get(key) or node.programs.setdefault(key, Programs(node, results))
        program = programs.find(recorder.run, recorder.dtype, place)
        recorder.node = node
        return program

    try:
        return program_of(recorder.node)
    except FuseError as error:
        return Explorer(recorder.tree, recorder.run).reread(recorder.node, error, program_of)


def _flat_weight(weight: Tensor | None, rows: int) -> Tensor | None:
    return (
        weight if weight is None or (weight.ndim == 2 and len(weight) == rows) else weight.reshape(rows, -1)
    )


def _in_one_pass(program: Program, run: Run, rest: Rest, batch: Batch, backend: str, checks: bool) -> Any:
    """Compute a result of which only each pair's sum of terms is needed."""
    divisor = divisor_of(rest, batch.rows)
    if rest.weight is None and rest.avg_factor is None:
        is_matrix = divisor is None and len(batch.shape) >= 2 and checks
        if is_matrix and (matrix := program.all_pairs(run, len(batch.shape), backend)) is not None:
            return matrix
    elif needs_gradient(rest.weight, rest.avg_factor):
        weight = _flat_weight(rest.weight, batch.rows)
        live = None if weight is None else (weight != 0).any(1, keepdim=True)
        return finish(program.sum_of_terms(Launch(run, live, checks, backend), None), weight, rest, batch)
    out = program.sum_of_terms(Launch(run, _flat_weight(rest.weight, batch.rows), checks, backend), divisor)
    return out if divisor is not None or len(batch.shape) == 1 else out.view(batch.shape)


def _restore(matrix: Tensor, meta: Meta, masks: dict[int, Tensor]) -> Tensor:
    """Give one of the kernel's outputs the shape and the type that it has in the function."""
    assert meta.axis is not None and meta.size is not None  # noqa: PT018
    if meta.size.selection is not None:
        mask = masks[meta.size.selection].flatten() != 0
        matrix = matrix.reshape(len(mask), -1)[mask]
    others = [size for axis, size in enumerate(meta.shape) if axis != meta.axis]
    return matrix.reshape(-1, *others).movedim(0, meta.axis).to(meta.device, meta.dtype)


def _in_two_passes(
    program: Program, run: Run, rest: Rest, batch: Batch, backend: str, checks: bool, place: Place
) -> dict[int, Tensor]:
    """Compute any results, by index. The kernel writes all their numbers, and PyTorch reduces them."""
    split, metas = program.split, program.split.metas
    totals = [i for i in split.results if metas[i].axis is None or metas[i].size.selection is not None]  # type: ignore[union-attr]
    if totals:
        rest.for_total(None, place)  # This raises if anything is left to apply.
        if rest.weight is not None:  # The function takes a weight, and ignores it.
            rest = rest._replace(weight=None)
    weight = _flat_weight(rest.weight, batch.rows)
    live = None if weight is None else (weight != 0).any(1, keepdim=True)
    launch = Launch(run, live, checks and not totals, backend)
    outputs = dict(zip(split.outputs, program.all_outputs(launch), strict=True))
    masks = {output.tensor: matrix for output, matrix in outputs.items() if output.kind == "mask"}

    def operands(step: Step) -> dict[int, Tensor]:
        own = [output for output in outputs if output.step == step.position]
        return {output.tensor: _restore(outputs[output], metas[output.tensor], masks) for output in own}

    tensors = run.replay(split.after, metas, operands)
    for index in dict.fromkeys(split.results):
        meta = metas[index]
        if meta.axis is None:
            continue
        tensors[index] = values = _restore(outputs[Output("result", index)], meta, masks)
        if index in totals:
            if rest.reduction is not None and rest.reduction != "none":
                raise place.refusal("it returns x[mask]. Return its sum or mean, or use torch.where")
        elif meta.axis == 0 and meta.shape[0] == 1:
            tensors[index] = finish(values, weight, rest, batch)
        elif rest.reduction is not None:
            raise place.refusal(
                "the first axis of its result does not number the pairs. Stack terms along the last"
            )
    return tensors


def _check_flattening(recorder: Recorder, split: Split, place: Place) -> None:
    """A reduction may mean something else once the axes that number the pairs are merged into one."""
    reductions = [step for step in split.steps if step.action is Action.REDUCE]
    if reductions and (recorder.has_read_size or any(len(step.call) > 3 for step in reductions)):
        raise place.refusal("it reduces over the pairs itself, so pred must have exactly one axis for them")


def _write_back(run: Run, split: Split, originals: list[Tensor]) -> None:
    """Change the caller's tensors as the function has changed its arguments."""
    for step, original in zip(split.changed, originals, strict=True):
        (changed,) = run.evaluate(split.steps, split.metas, step.outputs)
        storage = split.meta_of(step).storage
        writers = [other for other in split.steps if storage in other.writes]
        is_recorded = any(x.call[1] and split.metas[x.operands[0]].requires_grad for x in writers)
        with torch.set_grad_enabled(is_recorded):
            original.copy_(changed.reshape(original.shape))


class Fused:
    """The tapes and the kernels of one function."""

    def __init__(self, place: Place) -> None:
        self._place, self._tree = place, Tree()
        self._idle: dict[torch.device, list[Recorder]] = defaultdict(list)

    def __call__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        rest: Rest,
        batch: Batch,
        backend: str | None,
    ) -> Any:
        device = batch.boxes[0].device
        backend, idle = backends.choose(backend, batch.boxes[0]), self._idle[device]
        try:
            recorder = idle.pop()
        except IndexError:
            recorder = Recorder(self._tree, device)
        recorder.begin(batch.rows, batch.dtype)
        try:
            leaves, structure = _record(recorder, function, args, kwargs, batch)
            leaves = self._compute(recorder, leaves, rest, batch, backend, isinstance(args[0], Tensor))
        except BaseException:
            recorder.abandon()
            raise
        recorder.end()
        idle.append(recorder)
        return leaves[0] if structure is None else torch_internals.tree_unflatten(leaves, structure)

    def _compute(
        self,
        recorder: Recorder,
        leaves: list[Any],
        rest: Rest,
        batch: Batch,
        backend: str,
        has_plain_boxes: bool,
    ) -> list[Any]:
        place, run = self._place, recorder.run
        results = tuple([leaf.index for leaf in leaves if type(leaf) is Ref])
        if len(results) != len(leaves):
            for leaf in leaves:
                if not isinstance(leaf, (Ref, *_PLAIN_RESULTS)) and (leaf is not None or len(leaves) == 1):
                    kind = "None" if leaf is None else f"a {type(leaf).__name__}"
                    raise place.refusal(
                        f"it returns {kind}. Return a tensor, or a tuple or a dict of tensors"
                    )
        program = _find_program(recorder, results, place)
        split = program.split
        if len(batch.shape) != 1:
            _check_flattening(recorder, split, place)
        originals = [run.inputs[step.input] for step in split.changed]
        for step in split.changed:
            run.inputs[step.input] = run.inputs[step.input].clone()

        checks = has_plain_boxes and rest.reduction is not None
        if split.folded:
            terms = rest.for_total(split.folded, place)
            terms = terms or Rest(None, None, split.folded, True, False, rest.ignored)
            out = _in_one_pass(program, run, terms, batch, backend, checks and terms.reduction == "none")
            tensors = {results[0]: out.to(split.metas[results[0]].dtype)}
        elif len(results) == 1 and _has_one_sum_per_pair(split.metas[results[0]], rest, batch):
            tensors = {results[0]: _in_one_pass(program, run, rest, batch, backend, checks)}
        else:
            tensors = _in_two_passes(program, run, rest, batch, backend, checks, place)
        leaves = [tensors[x.index] if type(x) is Ref else _finish_real(x, rest, batch) for x in leaves]
        recorder.fill_kept_tensors()
        if originals:
            _write_back(run, split, originals)
        return leaves


def _has_one_sum_per_pair(meta: Meta, rest: Rest, batch: Batch) -> bool:
    """Return whether only the sum of each pair's terms is needed."""
    if meta.axis != 0 or meta.shape[0] != 1 or meta.size.selection is not None:  # type: ignore[union-attr]
        return False
    if rest.reduction is None:
        return meta.shape == (1,) and meta.dtype is batch.dtype
    if meta.shape in ((1,), (1, 1)):
        return True
    return rest.reduction != "none" and (rest.weight is None or rest.weight.ndim == len(batch.shape))


def _finish_real(leaf: Any, rest: Rest, batch: Batch) -> Any:
    """Treat a real tensor with one row per pair like the other per-pair results."""
    if not isinstance(leaf, Tensor) or leaf.shape[:1] != (batch.rows,):
        return leaf
    return finish(leaf, _flat_weight(rest.weight, batch.rows), rest, batch)
