"""What the Numba loops are written in: bundles of SIMD vectors, and programs applied to them.

A bundle is a tuple with one vector per column. Arguments named `program`, `width` and `form`
must be compile-time constants.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

from rotloss.cpu import vectors
from rotloss.cpu.emit import SCALARS, emit, filled
from rotloss.formula.program import Program, digest

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8  # float32 in a register
_PROGRAMS: dict[int, Program] = {}
Vectors = list[ir.Value]


def form_of(dtype: str, lanes: int | None = None) -> int:
    """A number by which compiled code can name a type of vector."""
    return 2 * (lanes or LANES) + (dtype == "float64")


def register(program: Program) -> int:
    """A number by which compiled code can name a program, the same in every process."""
    _PROGRAMS[key := digest(program)] = program
    return key


class Bundle(types.Type):
    def __init__(self, dtypes: tuple[str, ...], lanes: int) -> None:
        self.dtypes, self.lanes = dtypes, lanes
        self.vectors = [ir.VectorType(SCALARS[dtype], lanes) for dtype in dtypes]
        super().__init__(f"Bundle{dtypes}x{lanes}")


@register_model(Bundle)
class _BundleModel(models.PrimitiveModel):
    def __init__(self, manager: Any, bundle: Bundle) -> None:
        super().__init__(manager, bundle, ir.LiteralStructType(bundle.vectors))


def _operation(typer: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(typer)


def _lowered(result: Any, arguments: tuple[Any, ...], body: Callable[..., Any]) -> tuple[Any, Any]:
    """A Numba signature and code generator for `body`, which sees bundles as lists of vectors."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        def opened(value: ir.Value, numba_type: Any) -> Any:
            if isinstance(numba_type, Bundle):
                return [builder.extract_value(value, i) for i in range(len(numba_type.dtypes))]
            if isinstance(numba_type, types.BaseTuple):
                return [opened(builder.extract_value(value, i), part) for i, part in enumerate(numba_type)]
            return value

        out = body(builder, *map(opened, values, signature.args))
        if isinstance(result, Bundle):
            return cgutils.make_anonymous_struct(builder, out, ir.LiteralStructType(result.vectors))
        return context.get_dummy_value() if result is types.none else out

    return result(*arguments), generate


def _columns(width: int, form: Any) -> Bundle:
    lanes, double = divmod(form.literal_value, 2)
    return Bundle(("float64" if double else "float32",) * width, lanes)


def _in_every_lane(b: ir.IRBuilder, numbers: Vectors, bundle: Bundle) -> Vectors:
    return [
        vectors.splat(b, x if x.type == vector.element else b.fptrunc(x, vector.element), bundle.lanes)
        for x, vector in zip(numbers, bundle.vectors, strict=False)
    ]


@_operation
def apply(_: Any, program: Any, bundles: Any) -> Any:
    """Run a program on a tuple of bundles, laid end to end."""
    code = _PROGRAMS[program.literal_value]
    result = Bundle(tuple(code.steps[i].dtype for i in code.outputs), bundles[0].lanes)
    return _lowered(
        result, (program, bundles), lambda b, _, parts: emit(b, code, [v for part in parts for v in part])
    )


@_operation
def lockstep(_: Any, program: Any, own: Any, shared: Any, sums: Any) -> Any:
    """Run several copies of a program of (*own, *shared, *sums), an instruction of each in turn.

    The copies divide `own` among them. If there are `sums`, each copy adds to them; else their outputs are
    laid end to end. One pixel's arithmetic is a long chain, and several side by side keep a processor busy.
    """
    code = _PROGRAMS[program.literal_value]
    width = sum(step.name == "input" for step in code.steps) - len(shared.dtypes) - len(sums.dtypes)
    copies = len(own.dtypes) // width

    def body(b: ir.IRBuilder, _: Any, own: Vectors, shared: Vectors, sums: Vectors) -> Vectors:
        instructions, start = b.block.instructions, len(b.block.instructions)
        outputs: Vectors = []
        for at in range(0, len(own), width):
            result = emit(b, code, [*own[at : at + width], *shared, *sums])
            sums, outputs = (result, result) if sums else (sums, outputs + result)
        each = (len(instructions) - start) // copies
        instructions[start:] = [x for i in range(each) for x in instructions[start + i :: each]]
        return outputs

    result = (
        sums if sums.dtypes else Bundle(tuple(code.steps[i].dtype for i in code.outputs) * copies, own.lanes)
    )
    return _lowered(result, (program, own, shared, sums), body)


@_operation
def scratch(_: Any, size: Any, form: Any) -> Any:
    """The address of room for `size` vectors on the stack."""
    vector = _columns(1, form).vectors[0]

    def body(b: ir.IRBuilder, *_: Any) -> ir.Value:
        return b.ptrtoint(cgutils.alloca_once(b, vector, size.literal_value), vectors.ADDRESS)

    return _lowered(types.int64, (size, form), body)


@_operation
def zeros(_: Any, width: Any, form: Any) -> Any:
    result = _columns(width.literal_value, form)
    return _lowered(result, (width, form), lambda *_: [filled(vector, 0) for vector in result.vectors])


@_operation
def counting(_: Any, repeats: Any, period: Any, width: Any, form: Any) -> Any:
    """0, 1, ..., period − 1, 0, ... along the lanes, each `repeats` times. The next column counts on."""
    result, each, cycle = _columns(width.literal_value, form), repeats.literal_value, period.literal_value
    columns = [
        ir.Constant(vector, [i * cycle + lane // each % cycle for lane in range(result.lanes)])
        for i, vector in enumerate(result.vectors)
    ]
    return _lowered(result, (repeats, period, width, form), lambda *_: columns)


@_operation
def repeated(_: Any, numbers: Any, width: Any, form: Any) -> Any:
    """The first `width` of a tuple of float64, each in every lane."""
    result = _columns(width.literal_value, form)
    return _lowered(result, (numbers, width, form), lambda b, xs, *_: _in_every_lane(b, xs, result))


@_operation
def parameters(_: Any, job: Any, width: Any, form: Any) -> Any:
    """A job's parameters, each in every lane."""
    result = _columns(width.literal_value, form)

    def body(b: ir.IRBuilder, record: ir.Value, *_: Any) -> Vectors:
        first = cgutils.get_record_member(b, record, job.offset("parameters"), SCALARS["float64"])
        numbers = [b.load(b.gep(first, [vectors.INDEX(i)])) for i in range(len(result.dtypes))]
        return _in_every_lane(b, numbers, result)

    return _lowered(result, (job, width, form), body)


@_operation
def present(_: Any, count: Any, form: Any) -> Any:
    """1 in the first `count` lanes, and 0 in the rest."""
    result = _columns(1, form)

    def body(b: ir.IRBuilder, count: ir.Value, _: Any) -> Vectors:
        ones, noughts = (filled(result.vectors[0], number) for number in (1, 0))
        return [b.select(vectors.lanes_that(b, "<", count, result.lanes), ones, noughts)]

    return _lowered(result, (types.int64, form), body)


@_operation
def part(_: Any, bundle: Any, start: Any, stop: Any) -> Any:
    chosen = slice(start.literal_value, stop.literal_value)
    return _lowered(
        Bundle(bundle.dtypes[chosen], bundle.lanes), (bundle, start, stop), lambda b, xs, *_: xs[chosen]
    )


@_operation
def add(_: Any, left: Any, right: Any) -> Any:
    """The sum, in the precision of `left`."""

    def body(b: ir.IRBuilder, xs: Vectors, ys: Vectors) -> Vectors:
        return [b.fadd(x, y if x.type == y.type else b.fpext(y, x.type)) for x, y in zip(xs, ys, strict=True)]

    return _lowered(left, (left, right), body)


@_operation
def nonzero(_: Any, bundle: Any) -> Any:
    """A bit for each lane of the first column that is not 0. NaN is not."""

    def body(b: ir.IRBuilder, xs: Vectors) -> ir.Value:
        mask = b.bitcast(b.fcmp_unordered("!=", xs[0], filled(xs[0].type, 0)), ir.IntType(bundle.lanes))
        return b.zext(mask, vectors.ADDRESS)

    return _lowered(types.int64, (bundle,), body)


@_operation
def lane_sum(_: Any, bundle: Any) -> Any:
    """Of the first column."""
    return _lowered(getattr(types, bundle.dtypes[0]), (bundle,), lambda b, xs: vectors.total(b, xs[0]))


@_operation
def lane_max(_: Any, bundle: Any) -> Any:
    """Of the first column, which holds no NaN."""
    return _lowered(getattr(types, bundle.dtypes[0]), (bundle,), lambda b, xs: vectors.largest(b, xs[0]))


@_operation
def item(_: Any, bundle: Any, lane: Any) -> Any:
    """One lane of the first column."""
    result = getattr(types, bundle.dtypes[0])
    return _lowered(result, (bundle, types.int64), lambda b, xs, lane: b.extract_element(xs[0], lane))


@_operation
def spread(_: Any, bundle: Any, lane: Any) -> Any:
    """One lane of each column, in every lane."""

    def body(b: ir.IRBuilder, xs: Vectors, lane: ir.Value) -> Vectors:
        return [vectors.splat(b, b.extract_element(x, lane), bundle.lanes) for x in xs]

    return _lowered(bundle, (bundle, types.int64), body)


@_operation
def collect(_: Any, totals: Any, sums: Any, lane: Any) -> Any:
    """`totals`, with each column of `sums` added up into one of its lanes."""
    lanes = totals.lanes

    def body(b: ir.IRBuilder, totals: Vectors, sums: Vectors, lane: ir.Value) -> Vectors:
        here = vectors.lanes_that(b, "==", lane, lanes)
        added = [vectors.splat(b, vectors.total(b, x), lanes) for x in sums]
        return [b.select(here, b.fadd(t, x), t) for t, x in zip(totals, added, strict=True)]

    return _lowered(totals, (totals, sums, types.int64), body)


@_operation
def load(_: Any, matrix: Any, row: Any, count: Any, width: Any, form: Any) -> Any:
    """`count` rows of an (address, row stride, column stride), from `row` on."""
    result = _columns(width.literal_value, form)

    def body(b: ir.IRBuilder, matrix: Vectors, row: ir.Value, count: ir.Value, *_: Any) -> Vectors:
        return result.vectors and vectors.load_rows(
            b, matrix, row, count, result.vectors[0], len(result.dtypes)
        )

    return _lowered(result, (types.UniTuple(types.int64, 3), types.int64, types.int64, width, form), body)


@_operation
def store(_: Any, address: Any, row: Any, count: Any, bundle: Any) -> Any:
    """Write `count` rows of a contiguous matrix, from `row` on."""
    body = vectors.store_rows if bundle.dtypes else lambda *_: None
    return _lowered(types.none, (types.int64, types.int64, types.int64, bundle), body)


def _slots(b: ir.IRBuilder, address: ir.Value, at: ir.Value, bundle: Bundle) -> Vectors:
    first = b.gep(b.inttoptr(address, bundle.vectors[0].as_pointer()), [at])
    return [b.gep(first, [vectors.INDEX(i)]) for i in range(len(bundle.vectors))]


@_operation
def put(_: Any, address: Any, at: Any, bundle: Any) -> Any:
    """Write the columns, one after another, into an array of vectors from its vector `at` on."""

    def body(b: ir.IRBuilder, address: ir.Value, at: ir.Value, xs: Vectors) -> None:
        for x, slot in zip(xs, _slots(b, address, at, bundle), strict=True):
            b.store(x, slot, align=4)

    return _lowered(types.none, (types.int64, types.int64, bundle), body)


@_operation
def get(_: Any, address: Any, at: Any, width: Any, form: Any) -> Any:
    """The inverse of `put`."""
    result = _columns(width.literal_value, form)

    def body(b: ir.IRBuilder, address: ir.Value, at: ir.Value, *_: Any) -> Vectors:
        return [b.load(slot, align=4) for slot in _slots(b, address, at, result)]

    return _lowered(result, (types.int64, types.int64, width, form), body)
