"""Running a function on stand-ins, and noting each of its calls to PyTorch.

The function runs at every call of the fused loss, so its branches and side effects are its own. Whatever it
does with real tensors alone is left to PyTorch.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import EllipsisType, FrameType, NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import FunctionCtx
from torch.overrides import TorchFunctionMode

from rotloss import torch_internals
from rotloss.formula.tracing.errors import FuseError, Place, here, is_inside_try
from rotloss.formula.tracing.memory import MOST_ELEMENTS
from rotloss.fusing import functions, replay
from rotloss.fusing.functions import traits
from rotloss.fusing.outside import Outside
from rotloss.fusing.rehearsal import SampleError
from rotloss.fusing.replay import Run
from rotloss.fusing.rewrites import REWRITES
from rotloss.fusing.standin import StandIn
from rotloss.fusing.tape import (
    END,
    ROWS,
    Action,
    Call,
    Meta,
    Node,
    Ref,
    Role,
    Size,
    Step,
    new_input,
    ref,
    with_counts,
)
from rotloss.fusing.tree import DTYPES, Explorer, Slot, Tree

_LITERALS = {NoneType, str, EllipsisType, torch.dtype, torch.device, torch.layout, torch.memory_format}
_LITERALS.add(type(torch.FloatTensor))
_OPERANDS = (Tensor, int, float, np.number, np.bool_)
_PYTHON_DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_MERGED_AXES = (
    "The function sees the leading axes of pred as one. Reshape all its inputs to one row per pair."
)
_CANNOT_RAISE = (
    "it is inside a try statement, but a kernel gives NaN for a singular matrix and raises no error. "
    "Delete the try, and add a small number to the diagonal or use torch.where"
)
_AUTOCAST = "it runs under an autocast that the function turns on, but a kernel cannot. Remove that autocast"
_SQUEEZED = (
    "with a single pair it also removes the axis of the pairs, which changes what the function does next. "
    "Name the axis to remove, as in squeeze(-1)"
)
_NEVER = sys.maxsize
_NO_RUN, _NOTHING_OUTSIDE = Run([], [], {}), Outside([])
_REFERENCES_OF_UNUSED = sum(map(sys.getrefcount, {0: object()}.values()))


def _has_stand_in(types: Iterable[type]) -> bool:
    return id(StandIn) in map(id, types)  # The class compares equal to `Tensor`.


def _squeezes_pairs(step: Step, metas: Sequence[Meta]) -> bool:
    if traits(step.call[0]).name != "squeeze" or (meta := metas[step.operands[0]]).axis is None:
        return False
    axes = step.call[3:]
    return not axes or meta.axis in axes or meta.axis - len(meta.shape) in axes


class _Pool(dict[Slot, StandIn]):
    """Stand-ins are kept from run to run, because making a tensor takes longer than noting a call."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __missing__(self, slot: Slot) -> StandIn:
        index, dtype = divmod(slot, len(DTYPES))
        stand_in = torch_internals.make_wrapper(StandIn, DTYPES[dtype], self._recorder.device)
        vars(stand_in).update(_recorder=self._recorder, _ref=ref(index))
        self[slot] = stand_in
        return stand_in


class Recorder(TorchFunctionMode):
    """Follows one run at a time, and can then be used again."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.tree, self.device, self.pool = tree, device, _Pool(self)
        self.busy = False  # Set while its own code calls PyTorch.
        self.begin(0, torch.float32)

    def begin(self, rows: int, dtype: torch.dtype, has_merged_axes: bool = False) -> None:
        """Start an empty tape. `dtype` is the type in which the function sees its arguments."""
        self.node, self.dtype, self.has_merged_axes = self.tree.root(), dtype, has_merged_axes
        self.has_one_pair = rows == 1 and not has_merged_axes
        self.numbers: list[Any] = []
        self.run = Run([], self.numbers, {None: rows})
        self.has_read_size, self._tracks_gradients = False, is_grad_enabled()
        self.has_called_pytorch = False  # Whether any call has run on real tensors.
        self.refusal: FuseError | None = None
        self.explorer: Explorer | None = None
        self._outside = Outside(self.run.inputs)

    def box(self, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> StandIn:
        """Return the stand-in for pred, target or anchor. `shape` is that of one pair's box."""
        types = dtype, self.device, tensor.requires_grad
        return self._input(tensor, (new_input, True, "box", tuple, ROWS, *shape, END, *types))

    def argument(self, tensor: Tensor, shape: Sequence[int]) -> StandIn:
        """Return the stand-in for a further argument with one row per pair."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return self._typed_input(tensor, "argument", shape, dtype, tensor.device, tensor.requires_grad)

    def _typed_input(
        self, tensor: Tensor, role: Role, shape: Sequence[int], dtype: torch.dtype, device: Any, moving: bool
    ) -> StandIn:
        dtype = self.dtype if dtype.is_floating_point and dtype.itemsize < 4 else dtype
        return self._input(tensor, (new_input, True, role, tuple, *shape, END, dtype, device, moving))

    def _input(self, tensor: Tensor, call: Call) -> StandIn:
        self.run.inputs.append(tensor)
        self.node = node = self.node.children.get(call) or self._follow(call)
        return self.pool[node.slot]  # type: ignore[index]

    @torch_internals.skip_dynamo
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.busy:
            return function(*args, **(kwargs or {}))
        if not kwargs and len(args) == 1 and type(args[0]) is StandIn:
            return self.record_unary(function, args[0])
        if _has_stand_in(types) or self._makes_a_new_tensor(function, args, kwargs):
            return self.record(function, args, kwargs)
        return self._call_on_real_tensors(function, args, kwargs or {})

    def _makes_a_new_tensor(self, function: Any, args: Sequence[Any], kwargs: Any) -> bool:
        """Return whether a call on no stand-in must be recorded, since stand-ins may be written into it."""
        name, _, _, is_pytorch = traits(function)
        if not is_pytorch or (kwargs and ("out" in kwargs or kwargs.get("requires_grad"))):
            return False
        if name in functions.FROM_DATA:
            data = (*args, *(kwargs or {}).values())[name == "new_tensor"]
            if isinstance(data, (tuple, list)):
                items = torch_internals.tree_leaves(data)
                is_small = len(items) <= MOST_ELEMENTS and len(data) != self.run.counts[None]
                is_plain = all(isinstance(x, _OPERANDS) for x in items)
                return (is_small and is_plain) or _has_stand_in(map(type, items))
            return isinstance(data, (int, float))
        if name in functions.COPIES:
            return isinstance(args[0], Tensor) and args[0].numel() <= MOST_ELEMENTS if args else False
        return name in functions.FACTORIES

    def _call_on_real_tensors(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.has_called_pytorch |= traits(function).name != "set_grad_enabled"
        if traits(function).in_place or "out" in kwargs or kwargs.get("inplace"):
            first = args[:1] or list(kwargs.values())[:1]
            with self._own_work():
                changing = torch_internals.tree_leaves([first, kwargs.get("out")])
                self._outside.copy_before_change(changing, self.node)
        return replay.call(function, args, kwargs)

    @torch_internals.skip_dynamo
    def record_unary(self, function: Any, operand: StandIn) -> Any:
        """Do what `record` does, in fewer steps if the call is known."""
        node = self.node.children.get((function, is_grad_enabled() or self.check_no_grad(), operand._ref))
        if node is None or node.slot is None:
            return self.record(function, (operand,), None)
        self.node = node
        return self.pool[node.slot]

    @torch_internals.skip_dynamo
    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        """Put a call on the tape, and return stand-ins for its results."""
        name, _, first_number, _ = traits(function)
        if torch_internals.autocast_is_enabled() and torch.is_autocast_enabled(self.device.type):
            raise self.refuse(here(functions.label(function)), _AUTOCAST)
        if name in REWRITES:
            with self:  # PyTorch takes a mode off its stack while that handles a call.
                result = REWRITES[name](function, args, kwargs or {})
            if result is not NotImplemented:
                return result
        tokens, numbers = [function, is_grad_enabled() or self.check_no_grad()], []  # type: ignore[var-annotated]
        if first_number == _NEVER:
            self._encode(args, tokens, None)
        else:
            if first_number:
                self._encode(args[:first_number], tokens, None)
            self._encode(args[first_number:], tokens, numbers)
        if kwargs:
            for key, value in kwargs.items():
                tokens += dict, key
                self._encode((value,), tokens, None if first_number == _NEVER or key == "size" else numbers)
        call = tuple(tokens)
        self.numbers += numbers
        try:
            node = self.node.children.get(call) or self._follow(call)
        except SampleError as error:
            self._explain(error, function, args, kwargs or {})
        if node.slot is not None:
            self.node = node
            return self.pool[node.slot]
        step = node.step
        assert step
        if step.action is Action.EAGER:
            del self.numbers[len(self.numbers) - len(numbers) :]
            self.node = node.parent or node
            return self._call_eagerly(function, args, kwargs or {})
        self.node = node
        if step.container:
            return step.container(map(self.pool.__getitem__, node.slots))
        return step.answer

    def _explain(self, error: SampleError, function: Any, args: Sequence[Any], kwargs: Any) -> NoReturn:
        """Raise the best error for a call that has failed on the samples."""
        if self.has_merged_axes:
            self.refusal = FuseError(f"{error}\n{_MERGED_AXES}")
            raise self.refusal from None
        self._call_eagerly(function, args, kwargs)  # This raises the function's own error, if any.
        raise error

    def record_operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        """Record a call that came through PyTorch's dispatcher, which marks each result of a view as one.

        That can be done only once to a tensor, so such a stand-in cannot come from an earlier run.
        """
        known = self.node.tensors
        result = self.record(operator, args, kwargs)
        slots = self.node.slots
        if not operator.is_view or not slots or min(slots) < known * len(DTYPES):
            return result
        for slot in slots:
            del self.pool[slot]
        return self.pool[slots[0]] if type(result) is StandIn else [self.pool[slot] for slot in slots]

    def _encode(self, items: Iterable[Any], tokens: list[Any], numbers: list[Any] | None) -> None:
        """Append the tokens for some arguments. If there is a list for `numbers`, their values go there."""
        for item in items:
            kind = type(item)
            if kind is StandIn:
                tokens.append(item._ref or self.ref_of(item))
            elif kind is int or kind is float:
                if numbers is None:
                    tokens.append(item if kind is int else (float, repr(item)))
                else:
                    tokens.append(kind)
                    numbers.append(item)
            elif kind is slice:
                tokens.append(slice)
                self._encode((item.start, item.stop, item.step), tokens, None)
            elif kind in _LITERALS:
                tokens.append(item)
            elif isinstance(item, (tuple, list, range)):
                tokens.append(kind if kind is torch.Size else tuple if isinstance(item, tuple) else list)
                self._encode(item, tokens, numbers)
                tokens.append(END)
            elif kind is bool:
                tokens.append((bool, item))
            elif isinstance(item, Tensor):
                tokens.append(ref(self._index_of(item)))
            else:
                self._encode((self._plain(item, tokens[0]),), tokens, numbers)

    def _plain(self, item: Any, function: Any) -> Any:
        """Turn one of NumPy's values, or an instance of a subclass, into Python's own type."""
        if isinstance(item, np.generic) or (isinstance(item, np.ndarray) and item.dtype.kind in "biu"):
            return item.tolist()
        for kind in (int, float):
            if isinstance(item, kind):
                return kind(item)
        if isinstance(item, type) and item in _PYTHON_DTYPES:
            return _PYTHON_DTYPES[item]
        reason = f"it is given a {type(item).__name__}. Pass a tensor or a number"
        raise self.refuse(here(functions.label(function)), reason)

    def _index_of(self, tensor: Tensor) -> int:
        if (index := self._outside.index_of(tensor)) is None:
            with torch_internals.DisableTorchFunction():
                types = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
            index = self.ref_of(self._typed_input(tensor, "outside", *types)).index
            self._outside.add(tensor, index)
        return index

    def _follow(self, call: Call) -> Node:
        """Find or add the child for a call that is not among the children as it stands."""
        for child in self.node.sized:
            if child.step and with_counts(child.step.call, self.run.count) == call:
                return child
        place = here(functions.label(call[0]))
        if call[0] is not new_input and not traits(call[0]).is_pytorch:
            raise self.refuse(place, "it overrides __torch_function__. Call plain PyTorch instead")
        if traits(call[0]).name in functions.FAIL_ON_SINGULAR and is_inside_try(Recorder.follow.__code__):
            raise self.refuse(place, _CANNOT_RAISE)
        self.explorer = self.explorer or Explorer(self.tree, self.run)
        try:
            with self._own_work():
                return self.explorer.extend(self.node, call, place, self.has_read_size)
        except FuseError as error:
            self.refusal = error
            raise

    def _call_eagerly(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        stand_ins = [x for x in torch_internals.tree_leaves((args, kwargs)) if type(x) is StandIn]
        if traits(function).in_place and type(args[0]) is StandIn and not self.refusal:
            raise self.refuse(
                here(functions.label(function)), "it changes a view of a tensor outside the function"
            )
        tensors = dict(
            zip(map(id, stand_ins), self.evaluate([self.ref_of(x).index for x in stand_ins]), strict=True)
        )
        args, kwargs = torch_internals.tree_map_only(StandIn, lambda x: tensors[id(x)], (args, kwargs))
        if self.refusal and traits(function).in_place:
            args = (args[0].clone(), *args[1:])
        with self._own_work():
            return self._call_on_real_tensors(function, args, kwargs)

    def evaluate(self, indices: Sequence[int]) -> list[Tensor]:
        """Compute tensors on the tape in PyTorch."""
        with self._own_work():
            return self.run.evaluate(self.node.steps(), self.node.metas, indices)

    def is_selection(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds only the items that a mask selected."""
        return type(tensor) is StandIn and tensor._meta.selection is not None

    def read_size(self, size: Size) -> int:
        """Give Python the length of an axis that grows with the batch."""
        self.has_read_size = True
        if size.selection is not None and size.selection not in self.run.counts:
            steps = self.node.steps()[: size.selection + 1]
            mask = steps[-1].operands[1]
            if self.node.metas[mask].from_boxes:
                reason = "Python reads the size of x[mask], which depends on the boxes. Use torch.where"
                raise self.refuse(here("shape"), reason)
            with self._own_work():
                self.run.counts[size.selection] = int(
                    self.run.evaluate(steps, self.node.metas, [mask])[0].sum()
                )
        return self.run.count(size)

    def check_one_pair(self, indices: Sequence[int], measure: Callable[[Sequence[int]], int]) -> None:
        """Refuse if `squeeze` makes some measure of a tensor's shape differ between PyTorch and the tape.

        With a single pair, PyTorch's `squeeze()` also removes the axis of the pairs, which the tape keeps.
        """
        metas = self.node.metas
        squeezes = [step for step in self.node.steps() if _squeezes_pairs(step, metas)]
        if not squeezes:
            return
        indices = [i for i in indices if metas[i].selection is None]
        for index, tensor in zip(indices, self.evaluate(indices), strict=True):
            if measure(tensor.shape) != measure(metas[index].shape):
                raise self.refuse(squeezes[0].place, _SQUEEZED)

    def check_no_grad(self) -> bool:
        """Return False, which is the grad mode, unless that is because an `autograd.Function` is running."""
        if not self._tracks_gradients or torch_internals.is_forward_grad_enabled():
            return False
        if torch.is_inference_mode_enabled():
            return False
        # Its `forward` is the frame whose first argument is the context. Without one, assume the worst.
        place, arguments = here("an autograd.Function"), self.run.inputs
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not Recorder.follow.__code__:
            values = [frame.f_locals.get(name) for name in inspect.getargs(frame.f_code).args]
            if values and isinstance(values[0], FunctionCtx):
                place = here(type(values[0]).__name__.removesuffix("Backward"), frame.f_back)
                arguments = list(frame.f_locals.values())
            frame = frame.f_back
        with self._own_work():
            if any(
                getattr(x, "requires_grad", False) is True for x in torch_internals.tree_leaves(arguments)
            ):
                raise self.refuse(
                    place, "its own backward would be lost. Write it in plain PyTorch, with detach()"
                )
        return False

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Let calls to PyTorch through, although this mode may be active."""
        busy, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = busy

    @staticmethod
    def accepts(operand: Any) -> bool:
        return isinstance(operand, _OPERANDS)

    def refuse(self, place: Place, reason: str) -> FuseError:
        self.refusal = place.refusal(reason)
        return self.refusal

    def ref_of(self, stand_in: StandIn) -> Ref:
        if stand_in._ref is None or stand_in._recorder is not self:
            raise self.refuse(here("a tensor"), "it comes from another call of a fused function")
        return stand_in._ref

    def follow(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the function."""
        optimize = torch_internals.set_torchscript_optimization(False)  # Its fused kernels would read memory.
        try:
            with self:
                result = function(*args, **kwargs)
        finally:
            torch_internals.set_torchscript_optimization(optimize)
        if self.refusal:  # The function caught it, and so took a path that it would not take in PyTorch.
            raise self.refusal
        self._outside.check(self.node)
        if self.has_one_pair:
            self.check_one_pair(range(self.node.tensors), math.prod)
        return result

    def fill_kept_tensors(self, only_constants: bool = False) -> None:
        """Turn each stand-in that the function has stored somewhere into the real tensor."""
        pool = self.pool
        if sum(map(sys.getrefcount, pool.values())) == _REFERENCES_OF_UNUSED * len(pool):
            return
        references = list(map(sys.getrefcount, pool.values()))
        slots = [slot for slot, count in zip(pool, references, strict=True) if count > _REFERENCES_OF_UNUSED]
        if only_constants:
            slots = [slot for slot in slots if not self.node.metas[slot // len(DTYPES)].from_boxes]
        else:
            self._check_no_leaf_is_kept({slot // len(DTYPES) for slot in slots})
        tensors = self.evaluate([slot // len(DTYPES) for slot in slots])
        for slot, tensor in zip(slots, tensors, strict=True):
            with torch.enable_grad():
                torch_internals.become(pool.pop(slot), tensor.view_as(tensor))

    def _check_no_leaf_is_kept(self, kept: set[int]) -> None:
        for step in self.node.steps():
            makes_leaf = traits(step.call[0]).name == "requires_grad" or "requires_grad" in step.call
            if makes_leaf and any(i in kept and self.node.metas[i].requires_grad for i in step.outputs):
                raise step.place.refusal("it stores a new learnable tensor. Create that before the call")

    def abandon(self) -> None:
        """End a run that failed. A traceback may still hold its stand-ins."""
        with suppress(Exception):  # The function may have stored a table before it failed.
            self.fill_kept_tensors(only_constants=True)
        for stand_in in self.pool.values():
            vars(stand_in)["_ref"] = None
        self.pool.clear()
        self.end()

    def end(self) -> None:
        """Let go of the run's tensors."""
        self.run, self.explorer, self._outside = _NO_RUN, None, _NOTHING_OUTSIDE


def active() -> Recorder | None:
    """Return the recorder that is following this thread, if any."""
    if torch.compiler.is_dynamo_compiling() or not torch_internals.has_function_mode():
        return None
    for mode in torch_internals.function_modes():
        if type(mode) is Recorder and not mode.busy:
            return mode
    return None
