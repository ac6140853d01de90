"""The tree of all the tapes of one function, and how a run that leaves it adds a branch."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from rotloss import backends
from rotloss.formula.tracing.errors import USES_BATCH_SIZE, FuseError, Place
from rotloss.fusing.readings import other_readings, readings
from rotloss.fusing.rehearsal import Rehearsal, SampleError
from rotloss.fusing.replay import Run
from rotloss.fusing.tape import Action, Call, Meta, Node, Step, with_counts

T = TypeVar("T")
MOST_STEPS = 10_000  # On one tape.
_MOST_NODES = 50_000  # A function that keeps making new tapes must not use ever more memory.

Slot = int  # Names a stand-in, by its index on the tape and its type.
DTYPES = [x for x in vars(torch).values() if isinstance(x, torch.dtype)]


def slot_of(index: int, meta: Meta) -> Slot:
    return index * len(DTYPES) + DTYPES.index(meta.dtype)


class Tree:
    def __init__(self) -> None:
        self._roots: dict[torch.dtype, Node] = {}
        self.nodes = 0

    def root(self) -> Node:
        """Return the empty tape. The default dtype is part of it, because factories read it."""
        if self.nodes > _MOST_NODES:
            self._roots, self.nodes = {}, 0
        dtype = torch.get_default_dtype()
        return self._roots.get(dtype) or self._roots.setdefault(dtype, Node())


class Explorer:
    """Follows one run from its first unknown call onwards, with a rehearsal that keeps up with it."""

    def __init__(self, tree: Tree, run: Run) -> None:
        self._tree, self._run = tree, run
        self._rehearsal: Rehearsal | None = None
        self._rehearsed: Node | None = None

    def extend(self, node: Node, call: Call, place: Place, has_read_size: bool) -> Node:
        """Add a call to a tape. If it does not fit, the earlier calls may be read in another way."""
        steps = node.steps()
        if len(steps) >= MOST_STEPS:
            raise place.refusal(f"it makes over {MOST_STEPS:,} calls to PyTorch")
        reading = readings(call, self._run.counts, has_read_size)[0]
        try:
            rehearsal = self._rehearsal if self._rehearsed is node else None
            self._rehearsal = self._rehearsed = None
            rehearsal = rehearsal or self._rehearse(steps, [step.call for step in steps])
            step = rehearsal.add(reading, place)
            return self._keep(rehearsal, self._attach(node, step, rehearsal.metas))
        except FuseError as error:
            return self.reread(node, error, lambda found: found, (reading, place))

    def reread(
        self, node: Node, error: FuseError, check: Callable[[Node], T], last: tuple[Call, Place] | None = None
    ) -> T:
        """Find another reading of a tape, and of one more call, that passes `check`. Else raise `error`."""
        steps = node.steps()
        calls = [step.call for step in steps] + ([last[0]] if last else [])
        choices = [self._readings(call) for call in calls]
        for tape in other_readings(calls, choices):
            history: list[list[Meta]] = []
            try:
                rehearsal = self._rehearse(steps, tape[: len(steps)], history)
            except FuseError:
                continue
            try:
                if last:
                    rehearsal.add(tape[-1], last[1])
                    history.append(rehearsal.metas)
                trial = node.root()
                for step, metas in zip(rehearsal.steps, history, strict=True):
                    trial = trial.children.get(step.call) or self._child(trial, step, metas)
                result = check(trial)
            except FuseError as other:
                if isinstance(error, SampleError) and not isinstance(other, SampleError):
                    error = other  # This reading fits the shapes, so its reason is the better one.
                continue
            self._prefer(self._keep(rehearsal, trial))
            return result
        raise error

    def _readings(self, call: Call) -> list[Call]:
        if call[2:3] == ("box",):
            return [call]
        return readings(with_counts(call, self._run.count), self._run.counts, True)

    def _rehearse(
        self, steps: Sequence[Step], calls: Sequence[Call], history: list[list[Meta]] | None = None
    ) -> Rehearsal:
        """Rehearse a reading of steps that have already returned their stand-ins to the function."""
        rehearsal = Rehearsal(self._run.inputs, self._run.numbers)
        for old, call in zip(steps, calls, strict=True):
            new = rehearsal.add(call, old.place)
            if new.action is Action.EAGER or (new.outputs, new.answer is None) != (
                old.outputs,
                old.answer is None,
            ):
                raise old.place.refusal(USES_BATCH_SIZE)
            if history is not None:
                history.append(list(rehearsal.metas))
        return rehearsal

    def _keep(self, rehearsal: Rehearsal, node: Node) -> Node:
        if node.step and node.step.action is not Action.EAGER:
            self._rehearsal, self._rehearsed = rehearsal, node
        return node

    def _child(self, parent: Node, step: Step, metas: list[Meta]) -> Node:
        shared = parent.metas
        with backends.compiling:
            if isinstance(shared, list) and shared == metas[: len(shared)] and len(shared) == parent.tensors:
                shared += metas[len(shared) :]
            else:
                shared = list(metas)
        slots = tuple(slot_of(index, metas[index]) for index in step.outputs)
        return Node(
            parent, step, shared, len(metas), slots, slots[0] if slots and not step.container else None
        )

    def _attach(self, parent: Node, step: Step, metas: list[Meta]) -> Node:
        child = self._child(parent, step, metas)
        self._link(child)
        return child

    def _prefer(self, node: Node) -> None:
        while node.parent:
            self._link(node)
            node = node.parent

    def _link(self, child: Node) -> None:
        """Make a child the one that this run's call leads to."""
        parent, step = child.parent, child.step
        assert parent
        assert step
        with backends.compiling:
            parent.children.pop(with_counts(step.call, self._run.count), None)
            parent.children[step.call] = child
            if step.has_size:
                parent.sized = [child, *(x for x in parent.sized if x.step and x.step.call != step.call)]
            self._tree.nodes += 1
