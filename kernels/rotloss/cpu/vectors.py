"""SIMD vectors in generated code: reading and writing rows of boxes, and working across lanes.

A *bundle* is a list of vectors, with one vector per column and one lane per row.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from llvmlite import ir

from rotloss.cpu.code import INT32, INT64, TYPES, Array, Code, Number, Scalar
from rotloss.cpu.machine import LANES

Bundle = list[ir.Value]


def vector_type(dtype: str, lanes: int) -> ir.VectorType:
    return ir.VectorType(TYPES[dtype], lanes)


class _Filled(ir.Constant):
    """A vector constant with equal elements. Printing it element by element would slow compilation."""

    def __init__(self, vector: ir.VectorType, number: float | None) -> None:
        self.type, self.constant = vector, vector.element(number)

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def filled(vector: ir.VectorType, number: float | None) -> ir.Constant:
    return _Filled(vector, number)


def suffix(vector: ir.VectorType) -> str:
    """Return the part of an intrinsic's name that gives its type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _shuffle(code: Code, vector: ir.Value, picks: Iterable[int], second: ir.Value | None = None) -> ir.Value:
    picks = list(picks)
    mask = ir.Constant(ir.VectorType(INT32, len(picks)), picks)
    return code.shuffle_vector(vector, vector if second is None else second, mask)


def splat(scalar: Scalar, lanes: int) -> ir.Value:
    """Return a vector that holds the scalar in every lane."""
    code, value = scalar.code, scalar.value
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    zeros = ir.Constant(ir.VectorType(INT32, lanes), None)
    return code.shuffle_vector(code.insert_element(empty, value, INT32(0)), empty, zeros)


def first_lanes(count: Scalar, vector: ir.VectorType) -> ir.Value:
    """Return a vector that holds 1 in the first `count` lanes and 0 in the others."""
    code, lanes = count.code, vector.count
    positions = ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes)))
    limit = splat(Scalar(code, code.trunc(count.value, INT32)), lanes)
    return code.select(code.icmp_signed("<", positions, limit), filled(vector, 1), filled(vector, 0))


def nonzero(code: Code, vector: ir.Value) -> Scalar:
    """Return an integer with one bit per lane, which is set unless the lane is 0."""
    mask = code.fcmp_unordered("!=", vector, filled(vector.type, 0))
    return Scalar(code, code.zext(code.bitcast(mask, ir.IntType(vector.type.count)), INT64))


def total(code: Code, vector: ir.Value) -> Scalar:
    element, name = vector.type.element, f"vector.reduce.fadd.{suffix(vector.type)}"
    return Scalar(code, code.intrinsic(name, element, element(-0.0), vector, flags=["reassoc"]))


def totals(code: Code, bundle: Bundle) -> list[Scalar]:
    """Return the sum of the lanes of each vector. Adding up many vectors together takes fewer shuffles."""
    lanes = bundle[0].type.count
    level = bundle
    for _ in range(lanes.bit_length() - 1):
        pairs = zip_longest(level[::2], level[1::2], fillvalue=filled(bundle[0].type, 0))
        level = [
            code.fadd(*(_shuffle(code, a, range(start, 2 * lanes, 2), b) for start in (0, 1)))
            for a, b in pairs
        ]
    sums = stored(code, level).column(0, 0)
    return [sums[i] for i in range(len(bundle))]


def largest(code: Code, vector: ir.Value) -> Scalar:
    """Return the largest lane of a vector that holds no NaN."""
    name = f"vector.reduce.fmax.{suffix(vector.type)}"
    return Scalar(code, code.intrinsic(name, vector.type.element, vector, flags=["nnan"]))


class Bundles:
    """An array of bundles. It is on the stack, with room for `count` bundles, unless `address` is given."""

    def __init__(
        self, code: Code, types: Sequence[ir.VectorType], count: int = 1, address: Scalar | None = None
    ) -> None:
        self.code, self.types = code, types
        # LLVM packs booleans into bits, but a lane can be read alone only if it has an address.
        self._stored = [ir.VectorType(INT32, x.count) if x.element == TYPES["bool"] else x for x in types]
        self._record = ir.LiteralStructType(self._stored)
        self._pointer = (
            code.allocate(self._record, count) if address is None else code.array(address, "int64").pointer
        )

    def column(self, index: Number, column: int) -> Array:
        """Return the lanes of one vector as an array of scalars."""
        indices = [*self.code.alike(index), INT32(column)]
        pointer = self.code.gep(self._pointer, indices, source_etype=self._record)
        return Array(self.code, pointer, self._stored[column].element)

    def _as_given(self, bundle: Bundle) -> Bundle:
        return [
            x if x.type == given else self.code.icmp_signed("<", x, filled(x.type, 0))
            for x, given in zip(bundle, self.types, strict=True)
        ]

    def __getitem__(self, index: Number) -> Bundle:
        pointers = (self.column(index, i).pointer for i in range(len(self.types)))
        return self._as_given(
            [
                self.code.load(at, typ=stored, align=4)
                for at, stored in zip(pointers, self._stored, strict=True)
            ]
        )

    def __setitem__(self, index: Number, bundle: Bundle) -> None:
        """Store a bundle. A shorter bundle sets only the first columns."""
        for i, vector in enumerate(bundle):
            self.code.store(self.code.sext(vector, self._stored[i]), self.column(index, i).pointer, align=4)

    def spread(self, index: Number, lane: Scalar) -> Bundle:
        """Return a bundle that holds one row of a stored bundle in every lane."""
        return self._as_given([splat(self.column(index, i)[lane], x.count) for i, x in enumerate(self.types)])


def stored(code: Code, bundle: Bundle) -> Bundles:
    """Put a bundle on the stack, at index 0, where it can be updated or read lane by lane."""
    slot = Bundles(code, [vector.type for vector in bundle])
    slot[0] = bundle
    return slot


class Matrix(NamedTuple):
    """An input with one box per row. Its strides count elements, as PyTorch's do."""

    elements: Array
    row_stride: Scalar
    column_stride: Scalar
    width: int

    def offset(self, index: Number) -> "Matrix":
        """Return the matrix of the same layout that starts at a later element."""
        return self._replace(elements=self.elements.offset(index))

    def load(self, row: Scalar, count: Scalar, lanes: int = LANES) -> Bundle:
        """Load `count` rows as a bundle, whose remaining lanes hold zeros."""
        code, width = self.elements.code, self.width
        if not width:
            return []
        vector = ir.VectorType(self.elements.element, lanes)
        first = self.elements.offset(row * self.row_stride)
        # Strided rows, and the last few rows of a matrix, are first packed together on the stack.
        packed = Bundles(code, [vector] * width)
        copy = packed.column(0, 0)
        needs_copy = (count != lanes) | (self.row_stride != width) | (self.column_stride != 1)
        with code.when(needs_copy, likely=False):
            packed[0] = [filled(vector, 0)] * width
            with code.for_(0, count) as i:
                source, destination = first.offset(i * self.row_stride), copy.offset(i * width)
                for column in range(width):
                    destination[column] = source[column * self.column_stride]
        pieces = Array(code, code.select(needs_copy.value, copy.pointer, first.pointer), vector)
        return _to_columns(
            code, [code.load(pieces.offset(i).pointer, typ=vector, align=4) for i in range(width)]
        )


def _gather(code: Code, sources: Bundle, places: list[tuple[int, int]]) -> ir.Value:
    """Return a vector whose lanes come from the given (source, lane) places."""
    lanes = len(places)
    first, *others = sorted({source for source, _ in places})
    result, picks = sources[first], [lane for _, lane in places]
    if not others:
        return _shuffle(code, result, picks)
    for index in others:
        picks = [
            lanes + lane if own == index else pick for pick, (own, lane) in zip(picks, places, strict=True)
        ]
        result, picks = _shuffle(code, result, picks, sources[index]), list(range(lanes))
    return result


def _fence(code: Code, vector: ir.Value) -> ir.Value:
    """Keep LLVM from merging the shuffles before and after this point into slower ones."""
    return code.intrinsic(f"arithmetic.fence.{suffix(vector.type)}", vector.type, vector)


def _to_columns(code: Code, pieces: Bundle) -> Bundle:
    """Convert vectors that hold a matrix row by row into one vector per column.

    If the width is odd, the elements of a column all lie in different lanes. They can then be collected by
    blends, which are cheaper than moves across lanes, and put in order by a single permutation.
    """
    width, lanes = len(pieces), pieces[0].type.count
    columns = []
    for column in range(width):
        places = [divmod(row * width + column, lanes) for row in range(lanes)]
        if width % 2 and width > 1:
            blended = _gather(code, pieces, sorted(places, key=lambda place: place[1]))
            columns.append(_shuffle(code, _fence(code, blended), [lane for _, lane in places]))
        else:
            columns.append(_gather(code, pieces, places))
    return columns


def _to_rows(code: Code, columns: Bundle) -> Bundle:
    """Invert `_to_columns`."""
    width, lanes = len(columns), columns[0].type.count
    places = [(column, row) for row in range(lanes) for column in range(width)]
    if width % 2 and width > 1:
        destinations = [{(row * width + i) % lanes: row for row in range(lanes)} for i in range(width)]
        orders = [[rows[lane] for lane in range(lanes)] for rows in destinations]
        columns = [_fence(code, _shuffle(code, x, order)) for x, order in zip(columns, orders, strict=True)]
        places = [(column, i % lanes) for i, (column, _) in enumerate(places)]
    return [_gather(code, columns, places[start : start + lanes]) for start in range(0, len(places), lanes)]


def store_rows(matrix: Array, row: Scalar, count: Scalar, columns: Bundle) -> None:
    """Write the first `count` rows of a bundle into a contiguous matrix, and nothing beyond them."""
    code, vector, width = matrix.code, columns[0].type, len(columns)
    first, spare = matrix.offset(row * width), code.allocate(vector, width)
    is_partial = count < vector.count
    destination = Array(code, code.select(is_partial.value, spare, first.pointer), vector)
    for i, piece in enumerate(_to_rows(code, columns)):
        code.store(piece, destination.offset(i).pointer, align=4)
    with code.when(is_partial, likely=False), code.for_(0, count * width) as element:
        first[element] = Array(code, spare, vector.element)[element]


def prefetches(rows: Array, width: int) -> list[Callable[[Scalar], None]]:
    """Return one function per cache line in a vector of contiguous rows.

    Each takes the index of a vector, counted from `rows`, and prefetches its line, which need not exist.
    """

    def prefetch(element: int, index: Scalar) -> None:
        pointer = rows.offset(index * (width * LANES)).offset(element).pointer
        rows.code.intrinsic("prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))

    per_line = 16 if rows.element == TYPES["float32"] else 8
    return [partial(prefetch, element) for element in range(0, width * LANES, per_line)]
