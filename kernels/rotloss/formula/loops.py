"""Sums over the pixels of a grid, row by row, and the programs that a launcher runs for them.

A launcher works on a tile of pixels at once: `TILE_ROWS` rows, and as many columns as fill its lanes.
Each row starts at its own column, so a tile follows a slanted shape.
"""

from collections.abc import Callable
from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.op import Row, Value
from rotloss.formula.program import Program, ancestry, invariants, record

TILE_ROWS = 8


_ROWS, _COLUMNS = range(2)  # These say which loop a sum or an index belongs to.


def _sums(loop: int, count: Value, terms: Callable[[Value], Row]) -> list[Value]:
    index = Value("index", count.dtype, literal=loop)
    return [Value("sum", count.dtype, term, count, literal=loop) for term in terms(index)]


def sum_rows(count: Value, terms: Callable[[Value], Row]) -> list[Value]:
    """Return the sum of each of terms(i) over i < count.

    A tile may extend past `count`, so the terms must be 0 there.
    """
    return _sums(_ROWS, count, terms)


def sum_columns(count: Value, sample: Callable[[Value], Row], terms: Callable[..., Row]) -> list[Value]:
    """Return the sum of each of terms(*sample(i)) over the first `count` columns of one row.

    A lane holds a part of each sum, so the row's terms must be linear in them.
    """
    return _sums(_COLUMNS, count, lambda i: terms(*(Value("sample", x.dtype, x) for x in sample(i))))


class Loops(NamedTuple):
    setup: Program  # the inputs -> (rows, *state)
    start_row: Program  # (row, *state) -> (columns, *row state)
    sample: Program  # (column, *row state) -> samples
    add: Program  # (*samples, *row state, *row sums) -> row sums
    end_row: Program  # (row, *state, *row sums, *sums) -> sums


def _sums_of_loop(outputs: Row, loop: int) -> list[Value]:
    return [value for value in ancestry(outputs) if value.name == "sum" and value.literal == loop]


def _count(sums: Row) -> Value:
    return op.maximum(*dict.fromkeys(value.operands[1] for value in sums))


def _step(inputs: Row, sums: Row) -> Program:
    running = op.inputs(len(sums), sums[0].dtype)
    return record([*inputs, *running], [a + b.operands[0] for a, b in zip(running, sums, strict=True)])


def split_loops(inputs: Row, outputs: Row, is_needed: Value) -> tuple[Loops | None, list[Value]]:
    """Return the loops that the outputs need, if any, and their sums. The loops run only if `is_needed`."""
    if not (sums := _sums_of_loop(outputs, _ROWS)):
        return None, []
    if _sums_of_loop([operand for value in sums for operand in value.operands], _ROWS):
        raise ValueError("a sum over pixels cannot depend on another")
    # Several grids share the loops, which run for as long as any needs them.
    row, column = indices = op.inputs(2, inputs[0].dtype)
    for value in ancestry(sums):
        value.operands = tuple(
            indices[x.literal == _COLUMNS] if x.name == "index" else x for x in value.operands
        )
    terms = [value.operands[0] for value in sums]
    row_sums = _sums_of_loop(terms, _COLUMNS)
    state = invariants(terms, [row, column])
    pixel_terms = [value.operands[0] for value in row_sums]
    row_state = invariants(pixel_terms, [column])
    samples = [value for value in ancestry(pixel_terms) if value.name == "sample"]
    loops = Loops(
        record(inputs, [op.where(is_needed, _count(sums), 0), *state]),
        record([row, *state], [_count(row_sums), *row_state]),
        record([column, *row_state], [value.operands[0] for value in samples]),
        _step([*samples, *row_state], row_sums),
        _step([row, *state, *row_sums], sums),
    )
    return loops, sums
