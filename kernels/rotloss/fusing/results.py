"""Computing what a recorded run returns, with the weight and the reduction that are left to apply."""

from typing import Any, NamedTuple

from torch import Tensor

from rotloss import torch_internals
from rotloss.formula.tracing.errors import Place
from rotloss.fusing.batches import Batch
from rotloss.fusing.calling import Rest, divisor_of
from rotloss.fusing.kernels import Launch, Program
from rotloss.fusing.replay import Run
from rotloss.fusing.tape import Meta, Ref, Step
from rotloss.fusing.tracing import Output
from rotloss.fusing.unfused import finish
from rotloss.tensors import needs_gradient


class Recording(NamedTuple):
    """A finished run, apart from the values behind its tape."""

    program: Program
    leaves: list[Any]  # The items of the result, with a `Ref` for each stand-in.
    structure: Any  # How they are nested, or None for a single tensor.
    has_plain_boxes: bool  # Whether pred and target are tensors, and not tuples.


def _flat_weight(weight: Tensor | None, rows: int) -> Tensor | None:
    if weight is None or (weight.ndim == 2 and weight.shape[0] == rows):
        return weight
    return weight.reshape(rows, -1)


def _in_one_pass(program: Program, run: Run, rest: Rest, batch: Batch, backend: str, checks: bool) -> Any:
    """Compute a result of which only each pair's sum of terms is needed."""
    divisor = divisor_of(rest, batch.rows, program.widths[0])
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
    assert meta.axis is not None
    if meta.selection is not None:
        mask = masks[meta.selection].flatten() != 0
        matrix = matrix.reshape(len(mask), -1)[mask]
    others = [size for axis, size in enumerate(meta.shape) if axis != meta.axis]
    return matrix.reshape(-1, *others).movedim(0, meta.axis).to(meta.device, meta.dtype)


def _in_two_passes(
    program: Program, run: Run, rest: Rest, batch: Batch, backend: str, checks: bool, place: Place
) -> dict[int, Tensor]:
    """Compute any results, by index. The kernel writes all their numbers, and PyTorch reduces them."""
    split, metas = program.split, program.split.metas
    totals = [i for i in split.results if metas[i].axis is None or metas[i].selection is not None]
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


def _has_one_sum_per_pair(meta: Meta, rest: Rest, batch: Batch) -> bool:
    """Return whether only the sum of each pair's terms is needed."""
    if meta.axis != 0 or meta.shape[0] != 1 or meta.selection is not None:
        return False
    if rest.reduction is None:
        return meta.shape == (1,) and meta.dtype is batch.dtype
    if meta.shape in ((1,), (1, 1)):
        return True
    return rest.reduction != "none" and (rest.weight is None or rest.weight.ndim == len(batch.shape))


def _finish_real(leaf: Any, rest: Rest, batch: Batch) -> Any:
    """Treat an only result that is a real tensor, with one row per pair, like any other per-pair result."""
    if not isinstance(leaf, Tensor) or leaf.shape[:1] != (batch.rows,):
        return leaf
    return finish(leaf, _flat_weight(rest.weight, batch.rows), rest, batch)


def compute(recording: Recording, run: Run, rest: Rest, batch: Batch, backend: str, place: Place) -> Any:
    program, leaves, structure, has_plain_boxes = recording
    split, checks = program.split, has_plain_boxes and rest.reduction is not None
    meta = split.metas[split.results[0]] if len(split.results) == 1 else None
    if meta and split.folded:
        terms = rest.for_total(split.folded, place) or Rest(None, None, split.folded, True, False)
        out = _in_one_pass(program, run, terms, batch, backend, checks and terms.reduction == "none")
        tensors = {split.results[0]: out if out.dtype is meta.dtype else out.to(meta.dtype)}
    elif meta and _has_one_sum_per_pair(meta, rest, batch):
        tensors = {split.results[0]: _in_one_pass(program, run, rest, batch, backend, checks)}
    else:
        tensors = _in_two_passes(program, run, rest, batch, backend, checks, place)
    if structure is None:
        return tensors[split.results[0]]
    if structure.is_leaf():
        return _finish_real(leaves[0], rest, batch)
    leaves = [tensors[x.index] if type(x) is Ref else x for x in leaves]
    return torch_internals.tree_unflatten(leaves, structure)
