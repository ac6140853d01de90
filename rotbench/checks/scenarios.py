"""The ways in which training calls a loss. To add one, add a row to the table at the end.

`verify` compares each scenario with the plain call, `speed` times one, and `gate` compares each with an
earlier version of the loss. Baselines name a scenario by its key, so a key keeps its meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import Pairs
from rotbench.checks import inputs as steps
from rotbench.checks.inputs import Inputs, Step
from rotbench.checks.memory import fits
from rotbench.checks.records import Topic
from rotbench.losses.loss import Loss

# The names that --waive takes.
AUTOCAST, DEAD_ROWS, EMPTY_BATCH, LARGE_BATCH = "autocast", "dead rows", "empty batch", "large batch"
REDUCTION, VARYING_RESULTS = "reduction", "varying results"
GLOBAL_STATE = "global state"  # this is checked in every scenario
NO_GRADIENT = "no gradient"  # this is checked once, outside the scenarios


class Sequence(Enum):
    """The calls that are made before or after the one that is checked."""

    ALONE = auto()
    REPEATED = auto()  # the same call is made first
    AFTER_OTHER_BOXES = auto()  # a call on other boxes, in the same tensors, is made first
    BEFORE_OTHER_BOXES = auto()  # a call on other boxes is made before its backward
    BACKWARD_TWICE = auto()


@dataclass(frozen=True)
class Scenario:
    key: str
    name: str  # it completes a sentence such as "a pair's gradient changes in ..."
    arrangement: tuple[Step, ...] = ()  # the steps that add to and rearrange the tensors
    rows: int = 37  # whole vectors and a part of one, and less than any block
    live: Callable[[int], NDArray[np.intp]] = steps.all_rows  # the other rows must get no gradient
    reduction: str = "none"
    gradient: bool = True
    dtype: str | None = None  # by default, any
    autocast: bool = False
    threads: int = 1  # the fewest that it runs on
    sequence: Sequence = Sequence.ALONE
    topic: Topic = Topic.CALLS  # the check of `verify` that it belongs to
    applies: Callable[[Loss], bool] = lambda loss: True
    same_launch: bool = False  # for a kernel of rotloss, it takes the same path as another scenario
    may_raise: bool = False  # refusing this call is no wrong result
    waiver: str = ""  # what --waive takes, if a correct loss might not support it
    cure: str = ""

    def inputs(self, pairs: Pairs, device: str, dtype: str = "float32") -> Inputs:
        inputs = Inputs.of(pairs, self.rows, self.live(self.rows), self.dtype or dtype, device)
        for step in self.arrangement:
            inputs = step(inputs)
        return inputs

    @property
    def live_count(self) -> int:
        return len(self.live(self.rows))

    def without_gradient(self) -> "Scenario":
        return replace(self, gradient=False)


def _always(loss: Loss) -> bool:
    return True


def _takes_weight(loss: Loss) -> bool:
    return loss.takes_weight


def _weighs_or_divides(loss: Loss) -> bool:
    return loss.takes_weight or loss.takes_avg_factor


def _has_kernels(loss: Loss) -> bool:
    return loss.has_kernels


def _batch(rows: int) -> Scenario:
    cure = "Check the axes of every sum, squeeze and broadcast, and use no statistic of the batch."
    return Scenario(f"batch of {rows}", f"a batch of {rows}", rows=rows, same_launch=rows > 1, cure=cure)


def _upstream(key: str, *added: Step, cure: str = "", **fields: Any) -> Scenario:
    cure = cure or "Backward must multiply each row's gradient by that row's upstream gradient, unchanged."
    return Scenario(
        f"{key} upstream",
        f"a backward whose upstream gradient is {key}",
        added,
        cure=cure,
        same_launch=True,
        **fields,
    )


def _weighted(key: str, name: str, *added: Step, **fields: Any) -> Scenario:
    usual: dict[str, Any] = {"live": steps.three_in_four, "reduction": "mean", "applies": _takes_weight}
    return Scenario(key, name, added, topic=Topic.WEIGHTS, **usual | fields)


def _dead_rows(key: str, name: str, *added: Step, **fields: Any) -> Scenario:
    cure = "0 * NaN is NaN, in the gradient too. Select the rows with weight > 0 before computing the loss."
    return _weighted(key, name, *added, waiver=DEAD_ROWS, cure=cure, **fields)


_CONTIGUOUS = "Call .contiguous() before the kernel."
_WIDE_UPSTREAM = "A GradScaler multiplies the loss by 2**16 or more. Keep the upstream gradient in float32."
_FRESH_BUFFERS = "Allocate new buffers in each call, and keep what backward needs in ctx."
_MANY_BLOCKS = "Check that the grid covers every row, and that no buffer has a fixed size."
_WEIGHTS = (steps.weights_around_one, steps.anchors)
_COLUMN_WEIGHTS = (steps.weights_around_one, steps.weight_per_column)
_SPARSE_WEIGHTS = (steps.unit_weights, steps.weight_per_column, steps.divided_by_the_weights)
_ELEVEN = steps.divided_by(11.0)

PLAIN = Scenario("plain", "a plain call")

# `verify` reports the first failure, so simple scenarios come before those that build on them.
_TABLE = (
    Scenario(
        "repeated",
        "a repeated call",
        sequence=Sequence.REPEATED,
        waiver=VARYING_RESULTS,
        cure="Clear any buffer between calls. If a running mean or random noise is intended, turn it off "
        "for this check, for example with loss.eval(), because varying results cannot be compared.",
    ),
    # Where a batch has as many rows as something has columns, a wrong axis goes unnoticed.
    *map(_batch, (5, 4, 3, 2, 1)),
    Scenario("forward", "a call with no gradient", reduction="mean", gradient=False),
    Scenario(
        "float64",
        "float64 boxes",
        reduction="mean",
        dtype="float64",
        same_launch=True,
        applies=lambda x: not x.no_float64,
    ),
    Scenario(
        "float16",
        "a float16 prediction",
        (steps.float16_pred,),
        reduction="mean",
        dtype="float32",
        applies=_has_kernels,
    ),
    Scenario(
        "strided",
        "columns of wider tensors, which are not contiguous",
        (steps.columns_of_wider_tensors,),
        reduction="mean",
        may_raise=True,
        cure=_CONTIGUOUS,
    ),
    Scenario(
        "reused",
        "tensors that held other boxes in the call before",
        sequence=Sequence.AFTER_OTHER_BOXES,
        cure="Do not cache results by a tensor's address or shape.",
    ),
    Scenario(
        "twice",
        "the first of two calls before one backward",
        reduction="mean",
        sequence=Sequence.BEFORE_OTHER_BOXES,
        cure=_FRESH_BUFFERS,
    ),
    _upstream("uneven", steps.upstream(2, 0.25, 4, 0.5)),
    _upstream("negative", steps.upstream(-1, 2, -0.5)),
    _upstream("zero in some rows", steps.upstream(1), live=steps.three_in_four),
    _upstream("large", steps.upstream(2.0**24), cure=_WIDE_UPSTREAM),
    _upstream("small", steps.upstream(2.0**-28), cure=_WIDE_UPSTREAM),
    _upstream("strided", steps.upstream(2, 0.25, 4, 0.5), steps.strided_upstream, cure=_CONTIGUOUS),
    _upstream("expanded by sum()", steps.expanded_upstream, cure=_CONTIGUOUS),
    Scenario(
        "retained",
        "a second backward after retain_graph=True",
        (steps.upstream(2),),
        sequence=Sequence.BACKWARD_TWICE,
        same_launch=True,
        may_raise=True,
        cure="Backward must not change what forward has saved.",
    ),
    Scenario(
        "own reduction",
        "a call that leaves the reduction to the loss",
        rows=4,
        reduction="own",
        same_launch=True,
        gradient=False,
    ),
    Scenario(
        "empty",
        "a batch of 0",
        (steps.divided_by(1.0),),
        rows=0,
        reduction="mean",
        waiver=EMPTY_BATCH,
        cure="An image may have no objects. Begin with `if pred.numel() == 0: return pred.sum() * 0`.",
    ),
    Scenario("blocks", "a batch of 2,120", rows=2120, waiver=LARGE_BATCH, cure=_MANY_BLOCKS),
    Scenario(
        "many blocks",
        "a batch of 8,200",
        rows=8200,
        threads=2,
        applies=lambda loss: fits(loss, 8200),
        waiver=LARGE_BATCH,
        cure=_MANY_BLOCKS,
    ),
    Scenario(
        "autocast",
        "a call under autocast",
        dtype="float32",
        autocast=True,
        same_launch=True,
        waiver=AUTOCAST,
        cure="Autocast runs matrix products in 16 bits. Compute the loss inside "
        "`with torch.autocast(pred.device.type, enabled=False)`.",
    ),
    _weighted("gradient", "the mean", live=steps.all_rows, applies=_always, waiver=REDUCTION),
    _weighted(
        "mean",
        "the mean of a part of a tensor",
        steps.more_rows_behind,
        live=steps.all_rows,
        applies=_has_kernels,
    ),
    _weighted(
        "sum",
        "the sum",
        live=steps.all_rows,
        reduction="sum",
        applies=lambda loss: loss.reduces,
        may_raise=True,
        waiver=REDUCTION,
        cure='With reduction="sum", return the sum of the values, or raise an error if it is unsupported.',
    ),
    _weighted(
        "scaled mean",
        "a mean that is multiplied by -65,536",
        steps.scalar_upstream(-(2.0**16)),
        same_launch=True,
        live=steps.all_rows,
        applies=_always,
        waiver=REDUCTION,
    ),
    _weighted("weighted values", "weighted values", *_WEIGHTS, reduction="none", applies=_has_kernels),
    _weighted("weighted mean", "the weighted mean", *_WEIGHTS, steps.more_rows_behind),
    _weighted("column weights", "the mean with weights of shape (N, 5)", *_COLUMN_WEIGHTS),
    _weighted(
        "avg_factor", "the mean with avg_factor", _ELEVEN, live=steps.all_rows, applies=_weighs_or_divides
    ),
    _weighted(
        "weighted",
        "a weighted call with avg_factor",
        steps.uneven_weights,
        steps.anchors,
        steps.divided_by_the_weights,
        live=steps.all_rows,
    ),
    _weighted(
        "tensor avg_factor",
        "the mean with a tensor as avg_factor",
        *_WEIGHTS,
        _ELEVEN,
        steps.avg_factor_as_tensor,
    ),
    _dead_rows("nan rows", "a call with NaN in rows of weight 0", *_WEIGHTS, _ELEVEN, steps.nan_in_dead_rows),
    _dead_rows(
        "sparse",
        "a sparse call with empty boxes in rows of weight 0",
        *_SPARSE_WEIGHTS,
        steps.zeros_in_dead_targets,
        rows=2000,
        live=steps.one_in_a_thousand,
    ),
    _dead_rows(
        "padded",
        "a sparse call with NaN in rows of weight 0",
        *_SPARSE_WEIGHTS,
        steps.nan_in_dead_rows,
        rows=2000,
        live=steps.one_in_a_thousand,
    ),
    _dead_rows("no positives", "a call with every weight 0", *_WEIGHTS, _ELEVEN, live=steps.no_rows),
    _dead_rows(
        "own mean of no positives",
        "the mean with every weight 0",
        *_WEIGHTS,
        live=steps.no_rows,
        applies=lambda loss: loss.takes_weight and not loss.takes_avg_factor,
    ),
)
SCENARIOS = {scenario.key: scenario for scenario in _TABLE}
WAIVERS = (
    *dict.fromkeys(scenario.waiver for scenario in _TABLE if scenario.waiver),
    GLOBAL_STATE,
    NO_GRADIENT,
)
