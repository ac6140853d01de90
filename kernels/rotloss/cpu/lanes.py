"""What the Numba loops are written in: bundles of SIMD vectors, and programs applied to them.

A bundle is a tuple with one vector per column. Arguments named `program`, `width` and `kind`
must be compile-time constants.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from rotloss.cpu.emit import SCALARS, call, emit, filled, suffix
from rotloss.formula.program import Program, digest

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
_INDEX, _ADDRESS = ir.IntType(32), ir.IntType(64)
_KINDS = {4: "float32", 8: "float64"}  # a `kind` argument is the size in bytes
_PROGRAMS: dict[int, Program] = {}


def size_of(kind: str) -> int:
    return 4 if kind == "float32" else 8


def enrol(program: Program | None) -> int:
    """A number by which compiled code can name a program, the same in every process. 0 is none."""
    if program is None:
        return 0
    _PROGRAMS[key := digest(program)] = program
    return key


class Bundle(types.Type):
    def __init__(self, kinds: tuple[str, ...]) -> None:
        self.kinds = kinds
        self.vectors = [ir.VectorType(SCALARS[kind], LANES) for kind in kinds]
        super().__init__(f"Bundle{kinds}")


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
                return [builder.extract_value(value, i) for i in range(len(numba_type.kinds))]
            if isinstance(numba_type, types.BaseTuple):
                return [opened(builder.extract_value(value, i), part) for i, part in enumerate(numba_type)]
            return value

        out = body(builder, *map(opened, values, signature.args))
        if isinstance(result, Bundle):
            return cgutils.make_anonymous_struct(builder, out, ir.LiteralStructType(result.vectors))
        return context.get_dummy_value() if result is types.none else out

    return result(*arguments), generate


def _columns(width: Any, kind: Any) -> Bundle:
    return Bundle((_KINDS[kind.literal_value],) * width.literal_value)


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, picks: Any, second: ir.Value | None = None) -> ir.Value:
    mask = ir.Constant(ir.VectorType(_INDEX, len(picks)), list(picks))
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def _splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, _INDEX(0)), [0] * LANES)


def _counting(element: ir.Type, count: int = LANES) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, count), list(range(count)))


def _narrowed(builder: ir.IRBuilder, number: ir.Value, element: ir.Type) -> ir.Value:
    return number if number.type == element else builder.fptrunc(number, element)


def _sum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    element = vector.type.element
    return call(
        builder,
        f"llvm.vector.reduce.fadd.{suffix(vector.type)}",
        element,
        element(-0.0),
        vector,
        flags=["reassoc"],
    )


@_operation
def apply(_: Any, program: Any, bundles: Any) -> Any:
    """Run a program on a tuple of bundles, laid end to end."""
    code = _PROGRAMS[program.literal_value]
    result = Bundle(tuple(code.steps[i].kind for i in code.outputs))
    return _lowered(
        result, (program, bundles), lambda b, _, parts: emit(b, code, [v for part in parts for v in part])
    )


@_operation
def zeros(_: Any, width: Any, kind: Any) -> Any:
    result = _columns(width, kind)
    return _lowered(result, (width, kind), lambda *_: [filled(vector, 0) for vector in result.vectors])


@_operation
def counting(_: Any, kind: Any) -> Any:
    """0, 1, 2, ... along the lanes."""
    result = Bundle((_KINDS[kind.literal_value],))
    return _lowered(result, (kind,), lambda *_: [_counting(result.vectors[0].element)])


@_operation
def repeated(_: Any, numbers: Any, width: Any, kind: Any) -> Any:
    """The first `width` of a tuple of float64, each in every lane."""
    result = _columns(width, kind)

    def body(b: ir.IRBuilder, numbers: list[ir.Value], *_: Any) -> list[ir.Value]:
        return [
            _splat(b, _narrowed(b, x, vector.element))
            for x, vector in zip(numbers, result.vectors, strict=False)
        ]

    return _lowered(result, (numbers, width, kind), body)


@_operation
def present(_: Any, count: Any, kind: Any) -> Any:
    """1 in the first `count` lanes, and 0 in the rest."""
    result = Bundle((_KINDS[kind.literal_value],))

    def body(b: ir.IRBuilder, count: ir.Value, _: Any) -> list[ir.Value]:
        return [
            b.uitofp(
                b.icmp_signed("<", _counting(_INDEX), _splat(b, b.trunc(count, _INDEX))), result.vectors[0]
            )
        ]

    return _lowered(result, (types.int64, kind), body)


@_operation
def part(_: Any, bundle: Any, start: Any, stop: Any) -> Any:
    chosen = slice(start.literal_value, stop.literal_value)
    return _lowered(
        Bundle(bundle.kinds[chosen]), (bundle, start, stop), lambda b, vectors, *_: vectors[chosen]
    )


@_operation
def add(_: Any, left: Any, right: Any) -> Any:
    """The sum, in the precision of `left`."""

    def body(b: ir.IRBuilder, xs: list[ir.Value], ys: list[ir.Value]) -> list[ir.Value]:
        return [b.fadd(x, y if x.type == y.type else b.fpext(y, x.type)) for x, y in zip(xs, ys, strict=True)]

    return _lowered(left, (left, right), body)


@_operation
def any_nonzero(_: Any, bundle: Any) -> Any:
    """Of the first column. NaN counts as nonzero."""

    def body(b: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
        mask = b.bitcast(b.fcmp_unordered("!=", vectors[0], filled(vectors[0].type, 0)), ir.IntType(LANES))
        return b.icmp_unsigned("!=", mask, mask.type(0))

    return _lowered(types.boolean, (bundle,), body)


@_operation
def lane_sum(_: Any, bundle: Any) -> Any:
    """Of the first column."""
    return _lowered(getattr(types, bundle.kinds[0]), (bundle,), lambda b, vectors: _sum(b, vectors[0]))


@_operation
def item(_: Any, bundle: Any, lane: Any) -> Any:
    """One lane of the first column."""
    result = getattr(types, bundle.kinds[0])
    return _lowered(
        result, (bundle, types.int64), lambda b, vectors, lane: b.extract_element(vectors[0], lane)
    )


@_operation
def spread(_: Any, bundle: Any, lane: Any) -> Any:
    """One lane of each column, in every lane."""
    return _lowered(
        bundle, (bundle, types.int64), lambda b, xs, lane: [_splat(b, b.extract_element(x, lane)) for x in xs]
    )


@_operation
def collect(_: Any, totals: Any, sums: Any, lane: Any) -> Any:
    """`totals`, with each column of `sums` added up into one of its lanes."""

    def body(b: ir.IRBuilder, totals: list[ir.Value], sums: list[ir.Value], lane: ir.Value) -> list[ir.Value]:
        here = b.icmp_signed("==", _counting(_INDEX), _splat(b, b.trunc(lane, _INDEX)))
        return [
            b.select(here, b.fadd(t, _splat(b, _sum(b, s))), t) for t, s in zip(totals, sums, strict=True)
        ]

    return _lowered(totals, (totals, sums, types.int64), body)


def _element(builder: ir.IRBuilder, address: ir.Value, element: ir.Type, offset: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [offset])


@_operation
def load(_: Any, matrix: Any, row: Any, count: Any, width: Any, kind: Any) -> Any:
    """`count` rows of an (address, row stride, column stride), from `row` on. Spare lanes repeat the last."""
    result = _columns(width, kind)
    columns = range(width.literal_value)

    def body(
        b: ir.IRBuilder, matrix: list[ir.Value], row: ir.Value, count: ir.Value, *_: Any
    ) -> list[ir.Value]:
        if not columns:
            return []
        (address, row_step, column_step), element = matrix, result.vectors[0].element
        block = ir.VectorType(element, LANES * len(columns))
        packed = b.and_(
            b.icmp_signed("==", row_step, _ADDRESS(len(columns))),
            b.icmp_signed("==", column_step, _ADDRESS(1)),
        )
        slots = [cgutils.alloca_once(b, vector) for vector in result.vectors]
        with b.if_else(b.and_(packed, b.icmp_signed("==", count, _ADDRESS(LANES))), likely=True) as (
            whole,
            piecemeal,
        ):
            with whole:
                rows = b.load(
                    b.bitcast(_element(b, address, element, b.mul(row, row_step)), block.as_pointer()),
                    align=4,
                )
                for column in columns:
                    b.store(_shuffle(b, rows, range(column, block.count, len(columns))), slots[column])
            with piecemeal:
                gathered = [filled(vector, 0) for vector in result.vectors]
                last = b.sub(count, _ADDRESS(1))
                for lane in map(_ADDRESS, range(LANES)):
                    start = b.mul(b.add(row, b.select(b.icmp_signed("<", lane, last), lane, last)), row_step)
                    for column in columns:
                        offset = b.add(start, b.mul(column_step, _ADDRESS(column)))
                        gathered[column] = b.insert_element(
                            gathered[column], b.load(_element(b, address, element, offset)), lane
                        )
                for vector, slot in zip(gathered, slots, strict=True):
                    b.store(vector, slot)
        return [b.load(slot) for slot in slots]

    return _lowered(result, (types.UniTuple(types.int64, 3), types.int64, types.int64, width, kind), body)


@_operation
def store(_: Any, address: Any, row: Any, count: Any, bundle: Any) -> Any:
    """Write `count` rows of a contiguous matrix, from `row` on."""
    width = len(bundle.kinds)

    def body(
        b: ir.IRBuilder, address: ir.Value, row: ir.Value, count: ir.Value, vectors: list[ir.Value]
    ) -> None:
        if not vectors:
            return
        element = vectors[0].type.element
        while len(vectors) > 1:  # join them two by two; an odd one is joined to itself
            pairs = zip(vectors[0::2], vectors[1::2] + vectors[-1:], strict=False)
            vectors = [_shuffle(b, x, range(2 * x.type.count), y) for x, y in pairs]
        rows = _shuffle(
            b, vectors[0], [column * LANES + lane for lane in range(LANES) for column in range(width)]
        )
        first, spare = (
            _element(b, address, element, b.mul(row, _ADDRESS(width))),
            cgutils.alloca_once(b, rows.type),
        )
        with b.if_else(b.icmp_signed("==", count, _ADDRESS(LANES)), likely=True) as (whole, piecemeal):
            with whole:
                b.store(rows, b.bitcast(first, rows.type.as_pointer()), align=4)
            with piecemeal:
                b.store(rows, spare)
                size = width * (4 if element == SCALARS["float32"] else 8)
                cgutils.raw_memcpy(b, first, b.bitcast(spare, first.type), count, size)

    return _lowered(types.none, (types.int64, types.int64, types.int64, bundle), body)
