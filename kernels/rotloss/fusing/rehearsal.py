"""Finding out what a new call does, by running the tape on two sample pairs and on three.

PyTorch itself gives the types, the aliasing and `requires_grad`. The two sizes show which axis is the batch.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rotloss import torch_internals
from rotloss.formula.tracing.errors import MIXES_PAIRS, USES_BATCH_SIZE, FuseError, Place
from rotloss.fusing import functions
from rotloss.fusing.samples import Samples, leaves
from rotloss.fusing.tape import Action, Call, Ending, Meta, Ref, Size, Step, new_input, size_token

_READS_BOXES = (
    "Python reads a value that depends on the boxes. Write a branch with torch.where, and return the "
    "tensors that you want to log"
)
_ASSERTS = "it checks a value that depends on the boxes. Delete the assertion, or move it to the caller"
_WRITES_OUTSIDE = (
    "it writes a value that depends on the boxes into a tensor from outside the function, NumPy or "
    "torch.Tensor(). Make that tensor with torch.zeros, write a = a + b, or return the value"
)
_REDUCES_ITSELF = f'{MIXES_PAIRS}. Pass reduction="none", then take the sum or mean'
_SHAPE_FROM_VALUES = "its shape depends on the boxes. Use torch.where, or x[mask] = f(x[mask]) with one mask"


class SampleError(FuseError):
    """PyTorch raised an error on the samples. The function may fail on the real batch too."""


def _symbolic(meta: Meta) -> str:
    """Write a shape with N for the number of pairs."""
    sizes = [str(size) for size in meta.shape]
    if meta.axis is not None:
        sizes[meta.axis] = "N" if sizes[meta.axis] == "1" else f"{sizes[meta.axis]}N"
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def _batch_entry(index: Sequence[Any], x: Tensor, axis: int) -> Any:
    """Return the entry of an index that applies to an axis."""
    entries: list[Any] = []
    for entry in index:
        if entry is not None:
            is_mask = isinstance(entry, Tensor) and entry.dtype is torch.bool
            entries += [entry] * (entry.ndim if is_mask else 1)
    at = next((i for i, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    before, after = entries[:at], entries[at + 1 :]
    return [*before, *[slice(None)] * (x.ndim - len(before) - len(after)), *after, slice(None)][axis]


def _ending_after(step: Step, name: str, endings: list[Ending | None]) -> Ending:
    """Return the ending of arithmetic on totals, which keeps a sum or a mean only if it is linear."""
    totals = [ending for ending in endings if ending]
    own = totals[0]
    if step.writes and not endings[0]:
        return "other"
    if name in ("add", "sub", "rsub"):
        is_linear = totals == [own, own] or (own == "mean" and len(totals) == 1)
    elif name in ("div", "truediv"):
        is_reflected = step.call[0].__name__.startswith("__r")
        is_linear = type(step.call[2]) is Ref and totals == endings[:1] and not is_reflected
        is_linear &= "rounding_mode" not in step.call
    else:
        is_linear = len(totals) == 1 and (name == "mul" or name in functions.KEEP_VALUES)
    return own if is_linear else "other"


class Rehearsal:
    """The steps of one tape, with their results on the samples."""

    def __init__(self, inputs: Sequence[Tensor], numbers: Sequence[Any]) -> None:
        """Start a rehearsal. The two lists belong to the run, and grow with it."""
        self._inputs, self._numbers = inputs, numbers
        self._two, self._three = Samples(2), Samples(3)
        self.steps: list[Step] = []
        self.metas: list[Meta] = []
        self._index_of: dict[int, int] = {}  # By the id of a sample.
        self._storage_of: dict[int, int] = {}  # By address.
        # These hold storages, so that views and in-place operations need no rules.
        self._from_boxes: set[int] = set()
        self._outside: set[int] = set()
        self._row_numbers: set[int] = set()
        self._totals: dict[int, tuple[Ending, Place]] = {}

    def add(self, call: Call, place: Place) -> Step:
        """Run one more call. After an error or an eager step, the rehearsal cannot go on."""
        step = Step(call, place, len(self.steps), self.steps[-1].numbers.stop if self.steps else 0)
        with torch_internals.plain_pytorch():
            if call[0] is new_input:
                self._add_input(step)
            else:
                self._add_operation(step, functions.traits(call[0]).name)
        self.steps.append(step)
        return step

    def _add_input(self, step: Step) -> None:
        step.action, step.input = Action.INPUT, sum(earlier.action is Action.INPUT for earlier in self.steps)
        real = self._inputs[step.input]
        two, three = (samples.sample_of(step, real) for samples in (self._two, self._three))
        role = step.call[2]
        if role == "outside":
            self._outside.add(self._storage(two))
        elif role == "box" or (two.requires_grad and two.shape != three.shape):
            self._from_boxes.add(self._storage(two))
        self._keep(step, [two], [three])

    def _add_operation(self, step: Step, name: str) -> None:
        step.read = tuple(functions.operands_read(name, step.operands))
        if any(self.metas[i].selection is not None for i in step.operands):
            step.read = tuple(step.operands)  # Even the shape of a selection depends on its mask.
        if reason := self._why_not_in_kernel(step, name):
            return self._run_eagerly(step, reason)
        self._find_masks(step, name)

        versions = {i: torch_internals.version(self._two.tensors[i]) for i in step.operands}
        two, three = self._run(step)
        changed = [i for i in versions if torch_internals.version(self._two.tensors[i]) != versions[i]]
        if name == "data" and two is None:
            raise step.place.refusal("it replaces the data of a tensor. Use x.data.copy_(y)")
        step.writes = frozenset(self.metas[i].storage for i in changed)
        if step.writes & self._outside:
            return self._run_eagerly(step, _WRITES_OUTSIDE)
        if not leaves(two) and not changed and name != "requires_grad":
            return self._add_query(step, name, two, three)
        if len(leaves(two)) != len(leaves(three)):
            raise step.place.refusal(USES_BATCH_SIZE)
        self._check_inputs_keep_their_form(step)

        axes = [self._batch_axis(step, *both) for both in zip(leaves(two), leaves(three), strict=True)]
        axes += [self.metas[i].axis for i in changed]
        step.container = type(two) if isinstance(two, (tuple, list)) else None
        if reason := self._find_reductions(step, name, axes) or self._mark(step, name, leaves(two), axes):
            return self._run_eagerly(step, reason)
        return self._keep(step, leaves(two), leaves(three))

    def _add_query(self, step: Step, name: str, two: Any, three: Any) -> None:
        if name not in functions.QUERIES:
            raise step.place.refusal("it takes a tensor out of the kernel")
        if two != three and name != "grad_fn":
            raise step.place.refusal(USES_BATCH_SIZE)
        step.action, step.answer, step.read = Action.QUERY, two, ()

    def _check_inputs_keep_their_form(self, step: Step) -> None:
        """Refuse a change to an argument's shape or flags, which cannot reach the caller's tensor."""
        if not functions.traits(step.call[0]).in_place or not step.operands:
            return
        index = step.operands[0]
        if any(earlier.action is Action.INPUT and earlier.outputs == (index,) for earlier in self.steps):
            old, sample = self.metas[index], self._two.tensors[index]
            is_reshaped = sample.shape != old.shape_for(self._two.count)
            if is_reshaped or (sample.requires_grad != old.requires_grad and not step.writes):
                raise step.place.refusal(
                    "it changes the shape or the requires_grad of an argument. Do that to a clone"
                )

    def _find_reductions(self, step: Step, name: str, axes: list[int | None]) -> str | None:
        """Recognise a reduction over the pairs or a step after one. Return the reason if neither can be."""
        read = [self.metas[i] for i in step.read]
        if None in axes and any(meta.axis is not None for meta in read):
            if name not in functions.REDUCTIONS or not any(meta.from_boxes for meta in read):
                return _REDUCES_ITSELF if "reduction" in step.call else MIXES_PAIRS
            step.action = Action.REDUCE
        totals = [i for i in step.read if self.metas[i].ending]
        if not totals or (name == "grad" and all(map(self._is_plain_sum, totals))):
            return None  # The gradient of a sum over the pairs does not mix them.
        if any(axis is not None for axis in axes):
            origin = self._totals[self.metas[totals[0]].storage][1]
            raise origin.refusal(f"{MIXES_PAIRS}, and the result goes back into the value of each pair")
        if step.action is not Action.REDUCE:
            step.action = Action.FINISH
        return None

    def _mark(self, step: Step, name: str, results: list[Tensor], axes: list[int | None]) -> str | None:
        """Note what the storages that the step writes depend on. Return the reason if that is not allowed."""
        read = [self.metas[i] for i in step.read]
        from_boxes = any(meta.from_boxes for meta in read)
        numbers_rows = axes[0] is not None if name == "arange" else self._reads_row_numbers(step, name)
        is_index = name in functions.KEEP_ROW_NUMBERS and not any(x.is_floating_point() for x in results)
        if numbers_rows and (from_boxes or not is_index):
            return "the value of a pair depends on its place in the batch"

        known = len(self._storage_of)
        touched = {storage for storage in map(self._storage, results) if storage >= known} | step.writes
        if from_boxes:
            self._from_boxes |= touched
        if numbers_rows:
            self._row_numbers |= touched
        if step.action in (Action.REDUCE, Action.FINISH):
            ending = self._ending(step, name, results)
            origin = next((self._totals[meta.storage][1] for meta in read if meta.ending), step.place)
            if ending == "other":  # This also covers a view, such as total.detach().
                touched |= set(map(self._storage, results))
            self._totals |= dict.fromkeys(touched, (ending, origin))
        return None

    def _is_plain_sum(self, index: int) -> bool:
        meta = self.metas[index]
        sources = [step for step in self.steps if index in step.outputs or meta.storage in step.writes]
        return meta.ending == "sum" and [step.action for step in sources] == [Action.REDUCE]

    def _why_not_in_kernel(self, step: Step, name: str) -> str | None:
        if name in functions.AUTOGRAD_HOOKS:
            raise step.place.refusal("a kernel has no graph inside it. Write the same with detach()")
        if name in functions.ASSERTIONS:
            return f"{_ASSERTS}. For a torch.distributions object, pass validate_args=False"
        if name in functions.READS:
            return _ASSERTS if step.place.code.startswith("assert") else _READS_BOXES
        if name in functions.SHAPE_FROM_VALUES or (name == "where" and len(step.call) == 3):
            return _SHAPE_FROM_VALUES
        return None

    def _run_eagerly(self, step: Step, reason: str) -> None:
        """Leave the step to PyTorch, which is allowed only if it does not involve the boxes."""
        if any(self.metas[i].from_boxes for i in step.read) or step.writes - self._outside:
            raise step.place.refusal(reason)
        step.action = Action.EAGER

    def _run(self, step: Step) -> tuple[Any, Any]:
        try:
            return self._two.run(step, self._numbers), self._three.run(step, self._numbers)
        except Exception as error:
            reason = f"{USES_BATCH_SIZE}. On a few sample pairs it raises {type(error).__name__}: {error}"
            raise SampleError(*step.place.refusal(reason).args) from None

    def _find_masks(self, step: Step, name: str) -> None:
        """Recognise `x[mask]`, and check that selected items meet only others of their kind."""
        shaping = [self.metas[i] for i in functions.operands_that_shape(name, step.operands)]
        sizes = [meta.size for meta in shaping if meta.size] + [x for x in step.call if type(x) is Size]
        step.selections = tuple(dict.fromkeys(size.selection for size in sizes if size.selection is not None))
        if name in ("getitem", "setitem") and self._is_masked(step):
            self._add_masked_index(step, name)
        elif step.selections:
            if any(size.selection is None for size in sizes):
                self._refuse_unselected(step)
            self._guard_learnable_operands(step, name)

    def _add_masked_index(self, step: Step, name: str) -> None:
        read = [self.metas[i] for i in step.read]
        if any(meta.selection is not None for meta in read[:2]):
            raise step.place.refusal("it selects from a selection. Combine the two masks with &")
        if name == "setitem" and any(meta.size and meta.selection is None for meta in read[2:]):
            self._refuse_unselected(step)
        step.action = Action.SELECT if name == "getitem" else Action.PUT

    def _guard_learnable_operands(self, step: Step, name: str) -> None:
        step.guarded = tuple(
            i for i in step.read if self.metas[i].axis is None and self.metas[i].requires_grad
        )
        if step.guarded and (name not in functions.ELEMENTWISE or any(self.metas[i].axis for i in step.read)):
            raise step.place.refusal("it combines a learnable tensor with x[mask]. Use torch.where")

    def _refuse_unselected(self, step: Step) -> NoReturn:
        raise step.place.refusal("it combines x[mask] with a tensor that has all the pairs. Use torch.where")

    def _is_masked(self, step: Step) -> bool:
        """Check an index, and return whether it starts with a mask over the pairs."""
        (x, index, *_), _ = step.arguments(self._two.tensors, self._numbers, self._two.count)
        index = index if isinstance(index, tuple) else (index,)
        metas = [self.metas[self._index_of[id(entry)]] for entry in index if isinstance(entry, Tensor)]
        if any(meta.dtype is torch.bool and meta.axis is not None for meta in metas):
            is_basic = all(
                entry is None or entry is ... or isinstance(entry, (int, slice)) for entry in index[1:]
            )
            if not is_basic or metas[0].axis != 0:
                raise step.place.refusal(_SHAPE_FROM_VALUES)
            return True
        if (axis := self.metas[step.operands[0]].axis) is not None:
            self._check_slice_of_pairs(step, _batch_entry(index, x, axis), x, axis)
        return False

    def _check_slice_of_pairs(self, step: Step, entry: Any, x: Tensor, axis: int) -> None:
        """Refuse a fixed bound on the batch axis. One that is beyond the samples would go unnoticed."""
        if not isinstance(entry, slice):
            return
        (_, larger, *_), _ = step.arguments(self._three.tensors, self._numbers, self._three.count)
        other = _batch_entry(larger if isinstance(larger, tuple) else (larger,), x, axis)
        fixed_stop = entry.stop is not None and entry.stop == other.stop
        fixed_start = entry.start == other.start and not 0 <= (entry.start or 0) < (entry.step or 1)
        if fixed_stop or fixed_start:
            raise step.place.refusal(USES_BATCH_SIZE)

    def _batch_axis(self, step: Step, two: Tensor, three: Tensor) -> int | None:
        if two.ndim != three.ndim:
            raise step.place.refusal(USES_BATCH_SIZE)
        axes = [axis for axis in range(two.ndim) if two.shape[axis] != three.shape[axis]]
        if len(axes) > 1:
            shapes = " and ".join(_symbolic(self.metas[i]) for i in step.operands)
            reason = f"shapes {shapes} give an N×N result, which joins every pair with every other"
            raise step.place.refusal(f"{reason}. If that is a mistake, check keepdim and unsqueeze")
        if axes and 3 * two.shape[axes[0]] != 2 * three.shape[axes[0]]:
            raise step.place.refusal(USES_BATCH_SIZE)
        return axes[0] if axes else None

    def _reads_row_numbers(self, step: Step, name: str) -> bool:
        """Return whether the step uses `torch.arange(len(pred))` in any other way than as an index."""
        operands = list(step.read)
        if name in ("getitem", "setitem", "gather", "index_select"):
            value = [step.call[-1].index] if name == "setitem" and type(step.call[-1]) is Ref else []
            operands = operands[:1] + value
        return any(self.metas[i].storage in self._row_numbers for i in operands)

    def _ending(self, step: Step, name: str, results: list[Tensor]) -> Ending:
        """Find out whether the result is still the sum or mean of something that each pair computes."""
        if len(results) != 1 or results[0].ndim or not results[0].is_floating_point():
            return "other"
        if step.action is Action.REDUCE:
            plain = name == "sum" or (name == "mean" and not step.selections)
            return name if plain else "other"  # type: ignore[return-value]
        return _ending_after(step, name, [self.metas[i].ending for i in step.read])

    def _storage(self, sample: Tensor) -> int:
        return self._storage_of.setdefault(torch_internals.storage_address(sample), len(self._storage_of))

    def _keep(self, step: Step, twos: list[Tensor], threes: list[Tensor]) -> None:
        """Put the results on the tape."""
        selection = step.position if step.action is Action.SELECT else next(iter(step.selections), None)
        outputs = []
        for two, three in zip(twos, threes, strict=True):
            index = self._index_of.setdefault(id(two), len(self.metas))
            outputs.append(index)
            if index == len(self.metas):
                self._two.tensors[index], self._three.tensors[index] = two, three
                self.metas.append(self._meta(step, index, selection))
        step.outputs = tuple(outputs)
        if step.writes or functions.traits(step.call[0]).in_place:
            storages = step.writes | {self.metas[i].storage for i in step.operands[:1]}
            for index, old in enumerate(self.metas):
                if old.storage in storages:
                    self.metas[index] = self._meta(step, index, old.size.selection if old.size else None)

    def _meta(self, step: Step, index: int, selection: int | None) -> Meta:
        two = self._two.tensors[index]
        axis, shape, size = self._batch_axis(step, two, self._three.tensors[index]), list(two.shape), None
        if axis is not None:
            items = self._two.count(size_token(1, selection))
            if items > self._two.pairs and (axis != 0 or shape[axis] != items):
                raise step.place.refusal("it rearranges the items of x[mask]. Use torch.where")
            shape[axis] //= items
            size = size_token(shape[axis], selection)
        storage = self._storage(two)
        ending = self._totals[storage][0] if storage in self._totals else None
        from_boxes = storage in self._from_boxes
        return Meta(
            tuple(shape), axis, size, two.dtype, two.device, two.requires_grad, storage, from_boxes, ending
        )
