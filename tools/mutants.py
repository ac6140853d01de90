"""Measure `verify` by mutation: change one step of a built-in loss's program, and see whether it fails.

    python -m tools.mutants > results/mutants.md

A survivor is compared with the original on many more pairs, to tell whether it can change a result.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from rotbench.boxes.families import FAMILIES, STRICT_FAMILIES, boxes, family, generator, jittered, log_uniform
from rotbench.checks import rule
from rotbench.checks.child import ONE_THREAD, Child, Died
from rotbench.checks.evaluate import Batch, Evaluate, Outcome, aspect_limit, implementation, remembered
from rotbench.checks.kernels import check_kernel
from rotbench.checks.records import Settings
from rotbench.losses.catalogue import RECORDS
from rotbench.losses.under_test import resolve
from rotbench.output import environment
from rotbench.output.formats import as_markdown
from rotbench.output.tables import Block, Document, Table
from rotloss.cpu import elementwise as launcher
from rotloss.formula.elementwise import Plan
from rotloss.formula.program import Program, Step

CAUGHT, MISSED = "caught", "missed"
WITHIN_TOLERANCE, IDENTICAL, INVALID = "within the tolerance", "identical", "did not compile"
_FATES = (CAUGHT, MISSED, WITHIN_TOLERANCE, IDENTICAL, INVALID)
_REPLACEMENTS = {
    "add": "sub",
    "sub": "add",
    "mul": "add",
    "div": "mul",
    "min": "max",
    "max": "min",
    "and": "or",
    "or": "and",
    "xor": "or",
}
_REMOVABLE = ("neg", "abs", "sqrt", "floor", "exp2", "soft_step", "not")
_TIMEOUT = 120  # seconds; a mutant that is stopped counts as caught, so this must suffice on a busy machine
_SEARCH_PAIRS = 5000  # of each family


class Mutant(NamedTuple):
    loss: str
    dtype: str
    program: str  # "finish", or one of the programs of a sum over pixels
    position: int
    step: Step  # what takes the place of the step at that position
    change: str


def _changes(step: Step) -> Iterator[tuple[Step, str]]:
    """Yield each mutation of a step, with its description."""
    name, operands = step.name, step.operands
    if name == "constant" and step.dtype != "bool":
        assert step.literal is not None
        number = step.literal * 1.1 if step.dtype.startswith("float") else step.literal + 1
        number = number if number != step.literal and np.isfinite(step.literal) else 0.1
        yield step._replace(literal=number), f"{step.literal:.9g} to {number:.9g}"
    elif name in _REPLACEMENTS:
        yield step._replace(name=_REPLACEMENTS[name], literal=None), f"{name} to {_REPLACEMENTS[name]}"
    elif name in _REMOVABLE:
        yield (
            Step("and" if step.dtype == "bool" else "max", step.dtype, operands * 2, None),
            f"{name} removed",
        )
    elif name in ("where", "rarely"):
        yield Step("where", step.dtype, (operands[0], *operands[:0:-1]), None), "branches exchanged"
    if name in ("lt", "le", "sub", "div"):
        yield step._replace(operands=operands[::-1]), f"operands of {name} exchanged"
    if name in ("lt", "le", "eq"):
        other = "lt" if name == "le" else "le"
        yield step._replace(name=other), f"{name} to {other}"
    if name in ("add", "sub", "mul", "min", "max"):
        yield Step("max", step.dtype, operands[:1] * 2, None), f"second operand of {name} dropped"


@contextmanager
def _intercepted(change: Callable[[Plan], Plan]) -> Iterator[None]:
    """Pass every plan that the CPU launcher compiles through `change`."""
    worker = launcher.Worker

    def changed_worker(*arguments: Any) -> Any:
        return worker(*(change(x) if isinstance(x, Plan) else x for x in arguments))

    launcher._compiled.cache_clear()
    try:
        with mock.patch.object(launcher, "Worker", changed_worker):
            yield
    finally:
        launcher._compiled.cache_clear()


@cache
def _plan(name: str, dtype: str) -> Plan:
    """Return the plan of the value and the gradient, with no anchors and no weights."""
    plans: list[Plan] = []
    with _intercepted(lambda plan: plans.append(plan) or plan):  # type: ignore[func-returns-value]
        implementation(resolve(name))(Batch.of(*family("ordinary", 1, dtype=dtype)))
    return plans[0]


def _programs(plan: Plan) -> dict[str, Program]:
    return {"finish": plan.finish, **(plan.loops._asdict() if plan.loops else {})}


def sample(count: int, seed: int) -> list[Mutant]:
    """Draw the same number of mutants from each loss in each dtype."""
    mutants = []
    for name in RECORDS:
        for dtype in rule.TOLERANCES:
            possible = [
                Mutant(name, dtype, part, position, *change)
                for part, program in _programs(_plan(name, dtype)).items()
                for position, step in enumerate(program.steps)
                for change in _changes(step)
            ]
            chosen = generator(seed, f"{name} {dtype}").permutation(len(possible))
            mutants += [possible[i] for i in sorted(chosen[: -(-count // (2 * len(RECORDS)))])]
    return mutants


def _mutated(mutant: Mutant) -> Any:
    original = _plan(mutant.loss, mutant.dtype)
    program = _programs(original)[mutant.program]
    steps = (*program.steps[: mutant.position], mutant.step, *program.steps[mutant.position + 1 :])
    part = {mutant.program: program._replace(steps=steps)}
    if mutant.program != "finish":
        assert original.loops
        part = {"loops": original.loops._replace(**part)}
    changed = original._replace(**part)
    return _intercepted(lambda plan: changed if plan == original else plan)


@cache
def _search_pairs(name: str, dtype: str) -> Batch:
    """Return ten times as many pairs of each family as `verify` draws, and pairs of any size and shape."""
    loss, rng = resolve(name), generator(1, "mutants")
    count = _SEARCH_PAIRS // 10 if loss.tsize else _SEARCH_PAIRS
    parts = {
        kind: family(kind, count, 1, dtype, aspect_limit(loss)) for kind in (*FAMILIES, *STRICT_FAMILIES)
    }
    target = boxes(rng, 4 * count, (1, aspect_limit(loss)))
    target[:, :4] *= log_uniform(rng, 1e-5, 1e5, len(target))[:, None]
    parts["any scale"] = jittered(rng, target, log_uniform(rng, 1e-6, 10, len(target))), target
    pred, target = boxes(rng, 4 * count, (1, 30)), boxes(rng, 4 * count, (1, 30))
    pred[:, 2:4] *= log_uniform(rng, 1e-3, 1e3, len(pred))[:, None]
    pred[:, :2] = (
        target[:, :2] + rng.normal(size=(len(pred), 2)) * log_uniform(rng, 1e-2, 1e5, len(pred))[:, None]
    )
    parts["unrelated"] = pred, target
    parts["any magnitude"] = rng.choice([-1, 1], (2, count, 5)) * 10 ** rng.uniform(-37, 37, (2, count, 5))
    broken = np.array(family("ordinary", 30))
    broken[np.arange(30) % 2, np.arange(30), np.arange(30) // 2 % 5] = np.repeat(
        [np.nan, np.inf, -np.inf], 10
    )
    parts["not finite"] = broken
    pred, target = (np.concatenate(side).astype(dtype) for side in zip(*parts.values(), strict=True))
    return Batch(pred, target, np.repeat(list(parts), [len(part[0]) for part in parts.values()]))


@cache
def _original(name: str) -> Evaluate:
    return remembered(implementation(resolve(name)))


def _examine_survivor(mutant: Mutant) -> tuple[str, str]:
    """Return whether it is wrong on a pair on which the original is right, and the evidence."""
    loss, batch = resolve(mutant.loss), _search_pairs(mutant.loss, mutant.dtype)
    before = _original(mutant.loss)(batch)
    with _mutated(mutant):
        after = implementation(loss)(batch)
    numbers = [np.column_stack([outcome.value, np.asarray(outcome.gradient)]) for outcome in (before, after)]
    changed = ~np.isclose(*numbers, 0, 0, equal_nan=True).all(1)
    if not changed.any():
        return IDENTICAL, ""

    def shares(outcome: Outcome) -> NDArray[np.float64]:
        return rule.error_shares(
            lambda _: outcome,
            lambda pairs: (
                _original(mutant.loss)(pairs.astype("float64"))
                if pairs is batch
                else implementation(loss)(pairs)
            ),
            batch,
            lambda pairs, _: np.zeros((len(pairs.pred), 2), bool),
        )

    with np.errstate(all="ignore"):
        error = np.where(changed & (shares(before) <= 1), shares(after), 0)
    error[(rule.finite(after) != rule.finite(before)).any(1)] = np.inf
    if error.max() <= 1:
        return WITHIN_TOLERANCE, f"{error.max():.2g} of the allowed error"
    return MISSED, ", ".join(
        f"{name} ({n})" for name, n in Counter(batch.family[error > 1].tolist()).most_common(3)
    )


def judge(mutant: Mutant) -> tuple[str, str]:
    """Return the mutant's fate, and the finding or the pairs that decided it."""
    with _mutated(mutant), np.errstate(all="ignore"):
        check = check_kernel(resolve(mutant.loss), "cpu", mutant.dtype, Settings())
    if not check.failures:
        return _examine_survivor(mutant)
    return INVALID if check.failures[0].is_exception else CAUGHT, check.failures[0].kind.name.lower()


def judge_all(mutants: list[Mutant]) -> Iterator[tuple[str, str]]:
    """Judge them in a child process, because a mutant may crash or never leave its loop."""
    remaining = list(mutants)
    with tempfile.TemporaryDirectory() as folder:
        while remaining:
            with Child(ONE_THREAD | {"ROTLOSS_CACHE_DIR": folder}) as child:
                try:
                    while remaining:
                        yield child.run(partial(judge, remaining.pop(0)), timeout=_TIMEOUT)
                except Died as died:
                    yield CAUGHT, f"its process {died.how}"


_METHOD = """
A mutant is a built-in loss whose recorded program for the value and the gradient has one step changed. An
operation is replaced, removed, or has its operands exchanged or dropped, or a constant is made 10%
larger. Each loss, with its default parameters, gives the same number of mutants in float32 and in
float64. They are compiled for the CPU, and given to the kernel check of rotbench verify with its default
options. A mutant that crashes or never ends counts as caught.

A survivor is then run beside the original on about 140,000 other pairs, or a tenth as many for a pixel
grid. They are ten times as many pairs of each family, boxes scaled by 1e-5 to 1e5 ("any scale"), numbers
from 1e-37 to 1e37 ("any magnitude"), NaN and infinity. It
counts as missed if it exceeds the allowed error on any pair on which the original does not,
with no pair exempt, or if it changes whether a result is finite.

The other survivors are judged equivalent. Those that are identical gave the same bits on every pair: they
change a tie, a guard that another guard repeats, or the handling of weights that this call does not have.
Those within the tolerance change only the last digits, as the highest terms of a polynomial do. A search
cannot prove equivalence, so the share caught is an estimate.
"""


def document(judged: list[tuple[Mutant, tuple[str, str]]], seed: int) -> Document:
    def counts(fates: Counter[str]) -> list[str]:
        share = fates[CAUGHT] / max(1, fates[CAUGHT] + fates[MISSED])
        return [*(f"{fates[fate]:,}" for fate in _FATES), f"{share:.1%}"]

    def survivors(title: str, wanted: tuple[str, ...], evidence: str) -> Table:
        rows = [
            [mutant.loss, mutant.dtype, f"{mutant.program} {mutant.position}", mutant.change, detail or fate]
            for mutant, (fate, detail) in judged
            if fate in wanted
        ]
        return Table(title, ["loss", "dtype", "step", "change", evidence], rows, labels=5)

    every = Counter(fate for _, (fate, _) in judged)
    rows = [[name, *counts(Counter(fate for x, (fate, _) in judged if x.loss == name))] for name in RECORDS]
    headline = (
        f"Of {len(judged):,} mutants, {every[CAUGHT] + every[MISSED]:,} can change a result. "
        f"verify caught {every[CAUGHT]:,} of those, or {counts(every)[-1]}."
    )
    blocks: list[Block] = [
        headline,
        f"{environment.headline(environment.describe())}; seed {seed}",
        *(" ".join(paragraph.split()) for paragraph in _METHOD.split("\n\n")),
        Table("Mutants", ["loss", *_FATES, "share caught"], [*rows, ["all", *counts(every)]]),
        survivors("Missed", (MISSED,), "families in which it is wrong"),
        survivors("Judged equivalent", (WITHIN_TOLERANCE, IDENTICAL), "largest error"),
    ]
    return Document("verify, measured by mutation", blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=600, help="number of mutants")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    mutants = sample(given.count, given.seed)
    print(as_markdown(document(list(zip(mutants, judge_all(mutants), strict=True)), given.seed)), end="")


if __name__ == "__main__":
    from tools import mutants  # the child process finds `judge` under this name

    mutants.main()
