"""The loops that sum over a grid of pixels. The lanes hold a tile of pixels, and the pairs take turns."""

from llvmlite import ir

from rotloss.cpu import vectors
from rotloss.cpu.code import Code, Scalar
from rotloss.cpu.emit import emit, emit_interleaved, output_types
from rotloss.cpu.machine import LANES
from rotloss.cpu.vectors import Bundle, Bundles, filled
from rotloss.formula.loops import TILE_ROWS, Loops
from rotloss.formula.program import Program

_TILE_COLUMNS = LANES // TILE_ROWS
_TILES_PER_STEP = 3 if LANES == 16 else 4  # These were the fastest with AVX-512 and with AVX2.
# This many steps are sampled before they are added up, so that neither loop runs out of registers.
_STEPS_PER_RUN = 16


def _zero_sums(code: Code, program: Program) -> Bundles:
    return vectors.stored(code, [filled(vector, 0) for vector in output_types(program, LANES)])


def _sum_columns(code: Code, loops: Loops, columns: Scalar, row_state: Bundle) -> Bundle:
    """Sum along the rows of one tile."""
    vector, stride = row_state[0].type, _TILES_PER_STEP * _TILE_COLUMNS
    first_columns = [
        ir.Constant(vector, [start + lane % _TILE_COLUMNS for lane in range(LANES)])
        for start in range(0, stride, _TILE_COLUMNS)
    ]
    xs, sums = vectors.stored(code, first_columns), _zero_sums(code, loops.add)
    sample_types = output_types(loops.sample, LANES)
    samples = Bundles(code, sample_types * _TILES_PER_STEP, _STEPS_PER_RUN)
    steps = (code.maximum(columns, 0) + (stride - 1)) // stride
    with code.for_(0, steps, _STEPS_PER_RUN) as done:
        run = code.minimum(steps - done, _STEPS_PER_RUN)
        with code.for_(0, run) as step:
            samples[step] = emit_interleaved(code, loops.sample, [[x, *row_state] for x in xs[0]], [])
            xs[0] = [code.fadd(x, filled(vector, stride)) for x in xs[0]]
        with code.for_(0, run) as step:
            sampled, width = samples[step], len(sample_types)
            tiles = [sampled[at : at + width] + row_state for at in range(0, len(sampled), width)]
            sums[0] = emit_interleaved(code, loops.add, tiles, sums[0])
    return sums[0]


def _sum_rows(code: Code, loops: Loops, rows: Scalar, state: Bundle) -> Bundle:
    """Sum over the grid of one pair. Each lane of the result holds a part of the sum."""
    vector = state[0].type
    ys = vectors.stored(code, [ir.Constant(vector, [lane // _TILE_COLUMNS for lane in range(LANES)])])
    sums = _zero_sums(code, loops.end_row)
    with code.for_(0, rows, TILE_ROWS):
        (y,) = ys[0]
        columns, *row_state = emit(code, loops.start_row, [y, *state])
        row_sums = _sum_columns(code, loops, vectors.largest(code, columns).astype("int64"), row_state)
        sums[0] = emit(code, loops.end_row, [y, *state, *row_sums, *sums[0]])
        ys[0] = [code.fadd(y, filled(vector, TILE_ROWS))]
    return sums[0]


def sum_pixels(code: Code, loops: Loops, inputs: Bundle, count: Scalar) -> Bundle:
    """Return the sums over pixels of the first `count` pairs, with one pair per lane."""
    setup = vectors.stored(code, emit(code, loops.setup, inputs))
    totals = _zero_sums(code, loops.end_row)
    with code.for_(0, count) as lane:
        rows = setup.column(0, 0)[lane].astype("int64")
        with code.when(rows > 0):
            _, *state = setup.spread(0, lane)
            for column, total in enumerate(vectors.totals(code, _sum_rows(code, loops, rows, state))):
                totals.column(0, column)[lane] = total
    return totals[0]
