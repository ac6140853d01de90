"""Scalars, arrays and control flow for writing a launcher's loops as LLVM instructions.

A launcher is a Python function that runs once, at compile time. Ordinary `if` and `for` statements in it
decide what is generated. The `with` blocks of `Code` become branches and loops in the generated function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

TYPES = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "bool": ir.IntType(1),
}
INT32, INT64, POINTER = TYPES["int32"], TYPES["int64"], ir.PointerType()


def _arithmetic(on_integers: str, on_floats: str = "", flipped: bool = False) -> Callable[..., "Scalar"]:
    def apply(left: "Scalar", right: "Number") -> "Scalar":
        a, b = left.code.alike(right, left) if flipped else left.code.alike(left, right)
        name = on_integers if isinstance(a.type, ir.IntType) else on_floats
        return Scalar(left.code, getattr(left.code, name)(a, b))

    return apply


def _comparison(relation: str) -> Callable[..., "Scalar"]:
    def apply(left: "Scalar", right: "Number") -> "Scalar":
        a, b = left.code.alike(left, right)
        compare = left.code.icmp_signed if isinstance(a.type, ir.IntType) else left.code.fcmp_ordered
        return Scalar(left.code, compare(relation, a, b))

    return apply


class Scalar:
    """An integer, float or boolean in the generated code. `//` and `%` are for non-negative integers."""

    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> ir.Value:
        return self._value

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", flipped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", flipped=True)
    __floordiv__, __mod__, __rshift__ = _arithmetic("udiv"), _arithmetic("urem"), _arithmetic("lshr")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> "Scalar":
        return Scalar(self.code, self.code.not_(self.value))

    def __abs__(self) -> "Scalar":
        value = self.value
        return Scalar(self.code, self.code.intrinsic(f"fabs.{value.type.intrinsic_name}", value.type, value))

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value at compile time: use Code.when")

    def astype(self, dtype: str) -> "Scalar":
        value, result = self.value, TYPES[dtype]
        if value.type == result:
            return Scalar(self.code, value)
        if isinstance(value.type, ir.IntType):
            convert = self.code.zext if isinstance(result, ir.IntType) else self.code.sitofp
        elif isinstance(result, ir.IntType):
            convert = self.code.fptosi
        else:
            convert = self.code.fpext if dtype == "float64" else self.code.fptrunc
        return Scalar(self.code, convert(value, result))

    def lowest_bit(self) -> "Scalar":
        """Return the position of the lowest bit that is set. The integer must not be zero."""
        return Scalar(self.code, self.code.cttz(self.value, TYPES["bool"](1)))

    def bit_count(self) -> "Scalar":
        return Scalar(self.code, self.code.ctpop(self.value))


Number = Scalar | float


class Variable(Scalar):
    """A scalar that can be assigned to. Each use reads its value at that point."""

    def __init__(self, code: "Code", initial: Number) -> None:
        (value,) = code.alike(initial)
        self.code, self._type, self._slot = code, value.type, code.allocate(value.type)
        code.store(value, self._slot)

    @property
    def value(self) -> ir.Value:
        return self.code.load(self._slot, typ=self._type)

    def get(self) -> Scalar:
        """Return the current value, which later assignments do not change."""
        return Scalar(self.code, self.value)

    def set(self, number: Number) -> None:
        self.code.store(number.value if isinstance(number, Scalar) else self._type(number), self._slot)

    def add(self, number: Number) -> None:
        self.set(self + number)


class Array:
    """Scalars of one type in memory. Indices are not checked."""

    def __init__(self, code: "Code", pointer: ir.Value, element: ir.Type) -> None:
        self.code, self.pointer, self.element = code, pointer, element

    def offset(self, index: Number) -> "Array":
        """Return the array that starts at an index of this one."""
        pointer = self.code.gep(self.pointer, self.code.alike(index), source_etype=self.element)
        return Array(self.code, pointer, self.element)

    def __getitem__(self, index: Number) -> Scalar:
        return Scalar(self.code, self.code.load(self.offset(index).pointer, typ=self.element))

    def __setitem__(self, index: Number, number: Number) -> None:
        value = number.value if isinstance(number, Scalar) else self.element(number)
        assert value.type == self.element
        self.code.store(value, self.offset(index).pointer)

    def fetch_add(self, index: Number, amount: Number) -> Scalar:
        """Add to an element atomically, and return its earlier value."""
        (value,) = self.code.alike(amount)
        return Scalar(self.code, self.code.atomic_rmw("add", self.offset(index).pointer, value, "acq_rel"))


class Code(ir.IRBuilder):
    """The builder of one function, which takes a pointer and returns nothing."""

    def __init__(self, name: str) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), name)
        function.attributes.add("nounwind")
        # LLVM keeps variables in registers only if they are allocated in the first block.
        self._entry = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.block))

    def alike(self, *numbers: Number) -> list[ir.Value]:
        """Convert Python numbers to the type of the scalar among them, or else to int64 or float64."""
        values = [number.value if isinstance(number, Scalar) else number for number in numbers]
        default = INT64 if isinstance(values[0], int) else TYPES["float64"]
        common = next((value.type for value in values if isinstance(value, ir.Value)), default)
        return [value if isinstance(value, ir.Value) else common(value) for value in values]

    def intrinsic(self, name: str, result: ir.Type, *operands: ir.Value, flags: Sequence[str] = ()) -> Any:
        name = f"llvm.{name}"
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [operand.type for operand in operands]), name)
        return self.call(self.module.globals[name], operands, fastmath=flags)

    def allocate(self, element: ir.Type, count: int = 1) -> ir.Value:
        """Reserve memory on the stack, and return a pointer to it."""
        slot = self._entry.alloca(element if count == 1 else ir.ArrayType(element, count))
        slot.type = POINTER
        return slot

    def variable(self, initial: Number) -> Variable:
        return Variable(self, initial)

    def array(self, address: Scalar, dtype: str) -> Array:
        return Array(self, self.inttoptr(address.value, POINTER), TYPES[dtype])

    def local_array(self, count: int, dtype: str) -> Array:
        return Array(self, self.allocate(TYPES[dtype], count), TYPES[dtype])

    def where(self, test: Scalar, if_true: Number, if_false: Number) -> Scalar:
        return Scalar(self, self.select(test.value, *self.alike(if_true, if_false)))

    def minimum(self, a: Scalar, b: Number) -> Scalar:
        return self.where(a > b, b, a)

    def maximum(self, a: Scalar, b: Number) -> Scalar:
        return self.where(a < b, b, a)

    def when(self, test: Scalar, likely: bool | None = None) -> AbstractContextManager[Any]:
        """Generate an `if` statement."""
        return self.if_then(test.value, likely)

    def either(self, test: Scalar) -> AbstractContextManager[Any]:
        """Generate an `if` statement with an `else`. The context gives one context manager for each part."""
        return self.if_else(test.value)

    @contextmanager
    def while_(self, test: Callable[[], Scalar]) -> Iterator[None]:
        """Generate a `while` loop."""
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        self.cbranch(test().value, body, end)
        self.position_at_end(body)
        yield
        self.branch(head)
        self.position_at_end(end)

    @contextmanager
    def for_(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Scalar]:
        """Generate a loop over `range(start, stop, step)`, whose step must be positive."""
        index = self.variable(start)
        with self.while_(lambda: index < stop):
            yield index.get()
            index.add(step)

    @contextmanager
    def for_each_bit(self, mask: Scalar) -> Iterator[Scalar]:
        """Generate a loop over the positions of the bits that are set, from the lowest."""
        bits = self.variable(mask)
        with self.while_(lambda: bits != 0):
            yield bits.lowest_bit()
            bits.set(bits & (bits - 1))
