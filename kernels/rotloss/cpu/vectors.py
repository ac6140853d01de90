"""LLVM instructions that move numbers into, out of and across SIMD vectors."""

from collections.abc import Iterable, Sequence

from llvmlite import ir
from numba.core import cgutils

from rotloss.cpu.emit import call, filled, suffix

INDEX, ADDRESS = ir.IntType(32), ir.IntType(64)


def _shuffle(
    builder: ir.IRBuilder, vector: ir.Value, picks: Iterable[int], second: ir.Value | None = None
) -> ir.Value:
    picks = list(picks)
    mask = ir.Constant(ir.VectorType(INDEX, len(picks)), picks)
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, INDEX(0)), [0] * lanes)


def counting(element: ir.Type, lanes: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, lanes), list(range(lanes)))


def lanes_that(builder: ir.IRBuilder, relation: str, number: ir.Value, lanes: int) -> ir.Value:
    """A mask of the lanes whose position stands in `relation` to `number`."""
    return builder.icmp_signed(
        relation, counting(INDEX, lanes), splat(builder, builder.trunc(number, INDEX), lanes)
    )


def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    element, name = vector.type.element, f"llvm.vector.reduce.fadd.{suffix(vector.type)}"
    return call(builder, name, element, element(-0.0), vector, flags=["reassoc"])


def largest(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    name = f"llvm.vector.reduce.fmax.{suffix(vector.type)}"
    return call(builder, name, vector.type.element, vector, flags=["nnan"])


def load_rows(
    builder: ir.IRBuilder,
    matrix: Sequence[ir.Value],
    row: ir.Value,
    count: ir.Value,
    vector: ir.VectorType,
    width: int,
) -> list[ir.Value]:
    """Strided rows, and a last few, are first packed on the stack, where spare lanes hold zeros."""
    address, row_step, column_step = matrix
    block = ir.VectorType(vector.element, vector.count * width)
    first = builder.gep(builder.inttoptr(address, vector.element.as_pointer()), [builder.mul(row, row_step)])
    spare = builder.bitcast(cgutils.alloca_once(builder, vector, width), first.type)
    awkward = builder.icmp_signed("!=", count, ADDRESS(vector.count))
    for step, packed in ((row_step, width), (column_step, 1)):
        awkward = builder.or_(awkward, builder.icmp_signed("!=", step, ADDRESS(packed)))
    with builder.if_then(awkward, likely=False):
        for column in range(width):
            builder.store(
                filled(vector, 0), builder.gep(builder.bitcast(spare, vector.as_pointer()), [INDEX(column)])
            )
        with cgutils.for_range(builder, count) as loop:
            source = builder.gep(first, [builder.mul(loop.index, row_step)])
            copy = builder.gep(spare, [builder.mul(loop.index, ADDRESS(width))])
            for at in map(ADDRESS, range(width)):
                builder.store(
                    builder.load(builder.gep(source, [builder.mul(at, column_step)])), builder.gep(copy, [at])
                )
    rows = builder.load(builder.bitcast(builder.select(awkward, spare, first), block.as_pointer()), align=4)
    return [_shuffle(builder, rows, range(column, block.count, width)) for column in range(width)]


def _interleaved(builder: ir.IRBuilder, columns: Sequence[ir.Value]) -> list[ir.Value]:
    """Columns as rows, in vectors. LLVM would do one long shuffle an element at a time."""
    pieces, lanes = [], columns[0].type.count
    for start in range(0, lanes * len(columns), lanes):
        places = [divmod(start + i, len(columns)) for i in range(lanes)]  # (row, column)
        piece, picks = columns[0], [row for row, _ in places]
        for index, column in enumerate(columns[1:], 1):
            picks = [
                lanes + row if own == index else pick for pick, (row, own) in zip(picks, places, strict=True)
            ]
            piece, picks = _shuffle(builder, piece, picks, column), list(range(lanes))
        pieces.append(piece)
    return pieces


def store_rows(
    builder: ir.IRBuilder, address: ir.Value, row: ir.Value, count: ir.Value, columns: Sequence[ir.Value]
) -> None:
    """A last few rows go by way of the stack, so that nothing is written past the end."""
    vector, width = columns[0].type, len(columns)
    size = 4 if isinstance(vector.element, ir.FloatType) else 8
    first = builder.gep(
        builder.inttoptr(address, vector.element.as_pointer()), [builder.mul(row, ADDRESS(width))]
    )
    spare = builder.bitcast(cgutils.alloca_once(builder, vector, width), first.type)
    ragged = builder.icmp_signed("<", count, ADDRESS(vector.count))
    destination = builder.bitcast(builder.select(ragged, spare, first), vector.as_pointer())
    for i, piece in enumerate(_interleaved(builder, columns)):
        builder.store(piece, builder.gep(destination, [INDEX(i)]), align=size)
    with builder.if_then(ragged, likely=False):
        cgutils.raw_memcpy(builder, first, spare, count, width * size)
