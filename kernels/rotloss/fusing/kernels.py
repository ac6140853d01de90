"""The kernels of a finished tape: finding the one that fits a run, and launching it."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rotloss import autograd, backends, tensors, torch_internals
from rotloss.backends import launcher
from rotloss.formula import elementwise, op
from rotloss.formula.elementary import total
from rotloss.formula.gradients import gradient
from rotloss.formula.kernel import Kernel
from rotloss.formula.op import Row, Value
from rotloss.formula.program import ancestry, substitute
from rotloss.formula.tracing.errors import Place
from rotloss.formula.tracing.memory import LARGEST_WHOLE_FLOAT, is_negative_zero
from rotloss.fusing.merging import has_same_totals
from rotloss.fusing.replay import Run
from rotloss.fusing.tape import Node
from rotloss.fusing.tracing import Split, trace

_KEPT = 8  # Programs per tape.


class _Fixed:
    """A plan in the form that launchers take. They look it up by identity, as hashing a plan is slow."""

    def __init__(self, plan: elementwise.Plan) -> None:
        self._plan = plan

    def plan(self) -> elementwise.Plan:
        return self._plan


_fixed = cache(_Fixed)  # Equal plans share one compiled kernel.


class Launch(NamedTuple):
    """The arguments of a launch, apart from the program."""

    run: Run
    weight: Tensor | None  # With one row per pair.
    checks_boxes: bool  # Whether a box that is not finite makes its row NaN.
    backend: str


class Program:
    """A tape's formula, for certain values of the numbers that are compiled in."""

    def __init__(
        self, split: Split, run: Run, dtype: torch.dtype, varying: Sequence[int], place: Place
    ) -> None:
        self.split, self._dtype = split, tensors.precision(dtype)
        self._name = re.sub(r"\W", "_", place.operation, flags=re.ASCII)  # A GPU kernel takes this name.
        self._trace = found = trace(split, run, self._dtype, varying, place)
        self._place, self.widths = place, [len(row) for row in found.outputs]
        self.moving = tuple(sorted(set().union(*found.moved_by)))  # The inputs that get a gradient.
        self._variants: dict[Any, _Fixed] = {}
        self._allows_axes = {0: True, 1: True}
        self._choose_inputs(run)
        self._note_constants(run)

    def _choose_inputs(self, run: Run) -> None:
        """Decide which inputs the kernel reads as matrices, and which it gets as numbers."""
        split, found = self.split, self._trace
        used = set(ancestry(value for row in found.outputs for value in row))
        self._has_loops = any(value.name == "sum" for value in used)
        self._boxes = [step.input for step in split.inputs if step.call[2] == "box"]
        needed = {*self._boxes, *self.moving}
        needed |= {position for position, row in found.inputs.items() if not used.isdisjoint(row)}
        self._per_pair = {step.input for step in split.inputs if step.has_size}
        # Small tensors in the host's memory are passed as numbers. A GPU's are read by the kernel itself.
        shared = needed - self._per_pair - set(self.moving)
        self._on_host = sorted(position for position in shared if run.inputs[position].is_cpu)
        self._matrices = sorted(needed - set(self._on_host))
        self._parameters = [*found.numbers.values(), *(x for i in self._on_host for x in found.inputs[i])]
        self._integers = [i for i in sorted(needed) if run.inputs[i].dtype in (torch.int32, torch.int64)]

    def _note_constants(self, run: Run) -> None:
        """Keep the values of the numbers and tensors that are compiled in, for `fits` to compare."""
        split, found = self.split, self._trace
        steps = [step for step in split.steps if step.is_in_kernel] + (split.after if split.folded else [])
        self.constants = sorted({i for step in steps for i in step.numbers} - found.numbers.keys())
        self.constant_values = [run.numbers[position] for position in self.constants]
        self._zeros = [(i, is_negative_zero(run.numbers[i])) for i in self.constants if run.numbers[i] == 0]
        read = {i for step in steps for i in step.read}
        pinned = [x.input for x in split.inputs if x.input not in found.inputs and x.outputs[0] in read]
        self._pinned = [(position, run.inputs[position].tolist()) for position in pinned]

    def fits(self, run: Run) -> bool:
        """Return whether a run has the values that are compiled in."""
        numbers = run.numbers
        if list(map(numbers.__getitem__, self.constants)) != self.constant_values:
            return False
        for position, is_negative in self._zeros:
            if is_negative_zero(numbers[position]) != is_negative:
                return False
        for position in self._trace.whole_numbers:
            if abs(numbers[position]) > LARGEST_WHOLE_FLOAT:
                return False
        return not self._pinned or all(run.inputs[i].tolist() == values for i, values in self._pinned)

    def allows_axes(self, count: int, run: Run) -> bool:
        """Return whether the tape gives the same totals if this many axes number the pairs, and not one."""
        if count not in self._allows_axes:
            self._allows_axes[count] = has_same_totals(self.split, run, count)
        return self._allows_axes[count]

    def _plan(self, weight: int, checks_boxes: bool, value: Value, columns: Row, *more: Row) -> _Fixed:
        inputs = self._trace.inputs
        if self._has_loops:  # A plan changes the values inside its loops, so it gets copies.
            value, *columns = substitute([value, *columns], {})
        boxes = [inputs[position] for position in self._boxes] if checks_boxes else []
        matrices = [*(inputs[position] for position in self._matrices), *more]
        rows = elementwise.Rows(self._dtype, matrices, weight, self._parameters)
        return _fixed(rows.plan(self._name, value, columns, boxes))

    def _gradient(self, value: Value, moving: Sequence[int]) -> Row:
        return gradient(value, [x for position in moving for x in self._trace.inputs[position]])

    def _numbers(self, run: Run) -> tuple[float, ...]:
        numbers = list(map(run.numbers.__getitem__, self._trace.numbers))
        for position in self._on_host:
            numbers += run.inputs[position].flatten().tolist()
        return tuple(numbers)

    def _check_integers(self, run: Run) -> None:
        """Refuse integers that the kernel would round, because it reads them as floats."""
        limit = LARGEST_WHOLE_FLOAT if self._dtype == "float32" else 2**53
        reason = (
            f"it is given an integer above {limit:,}, which {self._dtype} would round. "
            "Compute what you need from that tensor before the call"
        )
        for tensor in map(run.inputs.__getitem__, self._integers):
            if not tensor.is_cpu:
                is_exact = tensor.long().clamp(-limit, limit).eq(tensor).all()
                torch_internals.assert_async(is_exact, f"cannot fuse {self._name}: {reason}")
            elif tensor.numel() and max(abs(int(x)) for x in tensor.aminmax()) > limit:
                raise self._place.refusal(reason)

    def _launch(self, variant: _Fixed, launch: Launch, divisor: Any, *more: Tensor) -> Any:
        run, weight, _, backend = launch
        if self._integers:
            self._check_integers(run)
        rows, pred, matrices = run.counts[None], run.inputs[0], []
        for position in self._matrices:
            matrix = run.inputs[position]
            if position not in self._per_pair:
                matrix = matrix.reshape(1, -1).to(pred.device, non_blocking=True).expand(rows, -1)
            elif matrix.ndim != 2 or matrix.shape[0] != rows:
                matrix = matrix.reshape(rows, -1)
            matrices.append(matrix if position < 2 else matrix.to(pred.device))
        arguments = (*matrices, *more, weight)
        if backend != "cpu" or pred.is_cpu:
            return launcher(backend, "elementwise")(variant, self._numbers(run), arguments, divisor)
        arguments = tuple(x if x is None else x.cpu() for x in arguments)
        results = launcher(backend, "elementwise")(variant, self._numbers(run), arguments, divisor)
        return tuple(x if x is None else x.to(pred.device) for x in results)

    def sum_of_terms(self, launch: Launch, divisor: Any) -> Tensor:
        """Return the sum of the only output's terms for each pair, or over all pairs and over `divisor`.

        One kernel computes the value and the gradient.
        """
        weight, moving = launch.weight, self.moving if torch.is_grad_enabled() else ()
        key = (0 if weight is None else weight.shape[1], launch.checks_boxes, moving)
        if (variant := self._variants.get(key)) is None:
            value = total(self._trace.outputs[0])
            variant = self._variants[key] = self._plan(*key[:2], value, self._gradient(value, moving))
        if not moving:
            return self._launch(variant, launch, divisor)[0]
        inputs, arguments = launch.run.inputs, (variant, launch, divisor)
        if moving == (0,) and inputs[0].ndim == 2:
            return autograd.eager(inputs[0], self._launch, arguments)
        shared = [position not in self._per_pair for position in moving]
        return autograd.eager_with_several(self._launch, arguments, shared, *[inputs[i] for i in moving])

    def all_outputs(self, launch: Launch) -> Sequence[Tensor]:
        """Return a matrix for each output. A second kernel computes the gradient, in the backward pass."""
        if not self.widths:
            return ()
        if not self.moving or not torch.is_grad_enabled():
            return self.forward(launch)
        return _Outputs.apply(self, launch, *[launch.run.inputs[position] for position in self._matrices])

    def forward(self, launch: Launch) -> Sequence[Tensor]:
        key = (int(launch.weight is not None), launch.checks_boxes, "forward")
        if key not in self._variants:
            columns = [value for row in self._trace.outputs for value in row]
            self._variants[key] = self._plan(*key[:2], op.constant(0, self._dtype), columns)
        matrix = self._launch(self._variants[key], launch, None)[1]
        if len(self.widths) == 1:
            return (matrix,)
        return [part.clone(memory_format=torch.contiguous_format) for part in matrix.split(self.widths, 1)]

    def backward(self, launch: Launch, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradient of each matrix. Outputs with no upstream gradient cannot make it NaN."""
        given = {i: grad for i, grad in enumerate(upstream) if grad is not None and self._trace.moved_by[i]}
        moving = sorted(set().union(*(self._trace.moved_by[i] for i in given)))
        if not moving:
            return [None] * len(self._matrices)
        key = (int(launch.weight is not None), launch.checks_boxes, "backward", tuple(given))
        if key not in self._variants:
            factors = [op.inputs(self.widths[i], self._dtype) for i in given]
            outputs = [value for i in given for value in self._trace.outputs[i]]
            value = total([a * b for a, b in zip((x for row in factors for x in row), outputs, strict=True)])
            zero = op.constant(0, self._dtype)
            self._variants[key] = self._plan(*key[:2], zero, self._gradient(value, moving), *factors)
        with torch.no_grad():
            matrix = self._launch(self._variants[key], launch, None, *given.values())[1]
        inputs = [launch.run.inputs[position] for position in moving]
        grads = autograd.split_gradient(
            matrix, inputs, [position not in self._per_pair for position in moving]
        )
        return [dict(zip(moving, grads, strict=True)).get(position) for position in self._matrices]

    def constant_outputs(self) -> list[int]:
        return [i for i, inputs in enumerate(self._trace.moved_by) if not inputs]

    @cached_property
    def _pairwise_kernel(self) -> Kernel:
        inputs, value = self._trace.inputs, total(self._trace.outputs[0])

        def formula(pred: Row, target: Row, anchor: None, *parameters: Value) -> Value:
            replaced = zip(
                [*inputs[0], *inputs[1], *self._parameters], [*pred, *target, *parameters], strict=True
            )
            return substitute([value], dict(replaced))[0]

        formula.__name__ = self._name
        return Kernel(formula, self._dtype, (len(inputs[0]), len(inputs[1])), len(self._parameters))

    def all_pairs(self, run: Run, pair_axes: int, backend: str) -> Tensor | None:
        """Compute a cost matrix without copying the boxes of every pair, if the inputs are those of one."""
        if self._matrices != [0, 1] or self._has_loops or (self.moving and torch.is_grad_enabled()):
            return None
        (pred, target), last = run.inputs[:2], pair_axes - 1
        if min(pred.ndim, target.ndim) <= pair_axes or pred.stride(last) or target.stride(last - 1):
            return None
        first, second = pred.select(last, 0).flatten(last), target.select(last - 1, 0).flatten(last)
        return backends.all_pairs(self._pairwise_kernel, self._numbers(run), first, second, backend)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, launch: Launch, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(program.forward(launch))
        ctx.program = program
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[i] for i in program.constant_outputs()))
        ctx.save_for_backward(*inputs)
        # The tensors that are passed as numbers may change before the backward pass.
        run = launch.run
        copies = [x.clone() if i in program._on_host else x for i, x in enumerate(run.inputs)]
        ctx.launch = launch._replace(run=Run(copies, run.numbers, run.counts))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # This raises if one has changed since the forward pass.
        return None, None, *ctx.program.backward(ctx.launch, upstream)


class Programs:
    """The programs of one tape. A number is compiled in until a run gives it another value."""

    def __init__(self, node: Node, results: tuple[int, ...]) -> None:
        self.split = Split(node, results)
        self._programs: list[Program] = []
        self._varying: set[int] = set()

    def find(self, run: Run, dtype: torch.dtype, place: Place) -> Program:
        for program in self._programs:
            if program.fits(run):
                return program
        with backends.compilation():
            for latest in self._programs[:1]:
                pairs = zip(latest.constants, latest.constant_values, strict=True)
                self._varying |= {position for position, value in pairs if run.numbers[position] != value}
            program = Program(self.split, run, dtype, sorted(self._varying), place)
            self._programs = [program, *self._programs][:_KEPT]
        return program
