"""Deciding which whole numbers in a tape follow from the batch size.

`len(pred)` is a plain int, so in a batch of 4 pairs, `x.view(4, 4)` has several readings. Each of them gives
the real call at the real batch size. So any reading that treats all pairs alike gives the right kernel, and
the order of the readings only affects how soon one is found.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice, product

from rotloss.fusing import functions
from rotloss.fusing.tape import END, ROWS, Call, new_input, size_token

Counts = Mapping[int | None, int]  # The number of pairs, under None, and the size of each known selection.

_MOST_READINGS = 200
_SMALL_BATCH = 16  # A buffer is more likely to have this many rows by chance than to have one row per pair.


def _size_positions(call: Call, name: str) -> list[int]:
    """Return the positions of the whole numbers that could be sizes."""
    if name in ("getitem", "setitem"):  # Only the bounds of a slice of the first axis can be.
        start = 4 if call[3] is tuple else 3
        positions: Sequence[int] = (start + 1, start + 2) if call[start] is slice else ()
    else:
        positions = range(2, len(call))
    return [i for i in positions if type(call[i]) is int and call[i - 1] not in ("dim", "axis")]


def _readings_of_input(call: Call, counts: Counts) -> list[Call]:
    """List the ways to read an input.

    A tensor whose length equals the batch size may or may not have one row per pair.
    """
    if call[4] is END or call[4] != counts[None]:
        return [call]
    per_pair = (*call[:4], ROWS, *call[5:])
    return [call, per_pair] if call[2] == "outside" and call[4] <= _SMALL_BATCH else [per_pair, call]


def readings(call: Call, counts: Counts, has_read_size: bool) -> list[Call]:
    """List the readings of one call, the most likely first."""
    if call[0] is new_input:
        return _readings_of_input(call, counts)
    name = functions.traits(call[0]).name
    if name not in functions.SIZED:
        return [call]
    positions = _size_positions(call, name)
    likely, unlikely = [], []
    for selection, count in reversed(list(counts.items())):
        factors = {i: call[i] // count if count else 1 for i in positions}
        fitting = [i for i, factor in factors.items() if factor > 0 and factor * count == call[i]]
        for chosen in [[i] for i in fitting] + ([fitting] if len(fitting) > 1 else []):
            sizes = {i: size_token(factors[i], selection) for i in chosen}
            reading = tuple(sizes.get(i, token) for i, token in enumerate(call))
            is_plausible = factors[chosen[0]] == 1 or name in functions.RESHAPES
            if has_read_size and chosen == positions[:1] and is_plausible:
                likely.append(reading)
            else:
                unlikely.append(reading)
    return [*likely, call, *unlikely]


def other_readings(calls: Sequence[Call], choices: Sequence[Sequence[Call]]) -> Iterator[list[Call]]:
    """Yield tapes that differ from `calls` in one step, then in two, and so on, the latest steps first."""
    others = {i: [x for x in options if x != calls[i]] for i, options in enumerate(choices)}
    ambiguous = [i for i in reversed(others) if others[i]]

    def tapes() -> Iterator[list[Call]]:
        for count in range(1, len(ambiguous) + 1):
            for positions in combinations(ambiguous, count):
                for replacements in product(*(others[i] for i in positions)):
                    replaced = dict(zip(positions, replacements, strict=True))
                    yield [replaced.get(i, call) for i, call in enumerate(calls)]

    return islice(tapes(), _MOST_READINGS)
