"""PyTorch's operators along small axes, on arrays of values: reductions, sorting and matrices.

Each rule takes the operator's first argument, then the others by name.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from operator import add, and_, or_
from typing import Any

import numpy as np

from rotloss.formula import ieee, op
from rotloss.formula.elementary import pick, total
from rotloss.formula.ieee import divide, like, multiply
from rotloss.formula.op import Row, Value

Array = Any  # a NumPy array of values
Dims = int | Sequence[int] | None
_LARGEST_MATRIX = 4  # cofactors cost n!


def _along(x: Array, dim: int, function: Callable[[Row], Any]) -> Array:
    """Apply `function` to each line of x along `dim`."""
    lines = np.moveaxis(np.atleast_1d(x), dim, -1)
    results = np.array([function(list(line)) for line in lines.reshape(-1, lines.shape[-1])], object)
    return np.moveaxis(results.reshape(*lines.shape[:-1], -1), -1, dim)


def reduced(function: Callable[[Row], Value], x: Array, dim: Dims = None, **_: Any) -> Array:
    """Reduce x along `dim`. The caller reshapes the result, so `keepdim` is not needed."""
    x = np.atleast_1d(x)
    dims = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    x = np.moveaxis(x, dims, range(-len(dims), 0))
    return _along(x.reshape(*x.shape[: -len(dims)], -1), -1, lambda line: [function(line)])


def mean(line: Row) -> Value:
    return divide(total(line), like(len(line), line[0]))


def _variance(x: Array, dim: Dims = None, correction: float | None = None, **_: Any) -> Array:
    def of(line: Row) -> Value:
        centre = mean(line)
        errors = [value - centre for value in line]
        return divide(
            ieee.dot(errors, errors), like(len(line) - (1 if correction is None else correction), line[0])
        )

    return reduced(of, x, dim)


def _root(x: Value) -> Value:
    """Return a square root whose gradient at 0 is 0, as in `norm` and `std`."""
    y = ieee.sqrt(x)
    return op.with_backward(y, [x], lambda g: [op.where(op.equal(y, 0), 0, 0.5 * g / y)])


def _norm(line: Row, p: float) -> Value:
    sizes = [abs(x) for x in line]
    if p == 2:
        return _root(ieee.dot(line, line))
    if math.isinf(p):
        return ieee.extreme(sizes, largest=p > 0)
    if p == 0:
        return total([ieee.sign(size) for size in sizes])
    powers = total([ieee.power(size, like(p, size)) for size in sizes])
    zero = op.equal(powers, 0)
    return op.where(zero, 0, ieee.power(op.where(zero, 1, powers), like(1 / p, powers)))


def _distances(x: Array, x2: Array, p: float, **_: Any) -> Array:
    return reduced(partial(_norm, p=p), x[..., :, None, :] - x2[..., None, :, :], -1)


def _logsumexp(line: Row) -> Value:
    top = op.detach(ieee.extreme(line, largest=True))
    top = op.where(abs(top) < math.inf, top, 0)
    return top + ieee.log(total([ieee.exp(x - top) for x in line]))


def _softmax(line: Row) -> Row:
    top = op.detach(ieee.extreme(line, largest=True))
    powers = [ieee.exp(x - top) for x in line]
    whole = total(powers)
    return [divide(power, whole) for power in powers]


def _log_softmax(line: Row) -> Row:
    top = op.detach(ieee.extreme(line, largest=True))
    shifted = [x - top for x in line]
    offset = ieee.log(total([ieee.exp(x) for x in shifted]))
    return [x - offset for x in shifted]


def _ranked(line: Row) -> list[Row]:
    return [(value, like(i, value)) for i, value in enumerate(line)]


def _best(x: Array, largest: bool, dim: int | None = None, **_: Any) -> tuple[Array, Array]:
    """Return the extreme value and its index. A NaN wins, and so does the first of equal values."""

    def better(best: Row, other: Row) -> Row:
        stays = other[0] <= best[0] if largest else best[0] <= other[0]
        return pick(stays | ieee.is_nan(best[0]), best, other)

    values, indices = (reduced(lambda line, i=i: reduce(better, _ranked(line))[i], x, dim) for i in (0, 1))  # type: ignore[misc]
    return values, indices


def _extreme(x: Array, largest: bool, **arguments: Any) -> Any:
    """Compute `max` or `min`, which also return an index if they are given an axis."""
    if "dim" in arguments:
        return _best(x, largest, **arguments)
    return reduced(partial(ieee.extreme, largest=largest), x)


def _sort(x: Array, dim: int, descending: bool = False, **_: Any) -> tuple[Array, Array]:
    """Sort by exchanging neighbours, so that equal values keep their order. NaN is the largest value."""

    def ordered(line: Row) -> Row:
        items = _ranked(line)
        for turn in range(len(items)):
            for i in range(turn % 2, len(items) - 1, 2):
                a, b = items[i : i + 2]
                low, high = (b, a) if descending else (a, b)
                stays = (low[0] <= high[0]) | ieee.is_nan(high[0])
                items[i : i + 2] = pick(stays, a, b), pick(stays, b, a)
        return [item[part] for part in (0, 1) for item in items]

    values, indices = np.split(_along(x, dim, ordered), 2, dim)
    return values, indices


def _ranks(x: Array, dim: int, ranks: Sequence[int], descending: bool = False) -> list[Array]:
    return [part.take(ranks, dim) for part in _sort(x, dim, descending)]


def _median(x: Array, dim: int | None = None, **_: Any) -> list[Array]:
    x, dim = (x.ravel(), 0) if dim is None else (x, dim)
    values, indices = _ranks(x, dim, [(x.shape[dim] - 1) // 2])
    last = _ranks(x, dim, [-1])[0]  # NaN, if there is any
    return [np.frompyfunc(lambda y, z: op.where(ieee.is_nan(z), z, y), 2, 1)(values, last), indices]


def _matmul(a: Array, b: Array) -> Array:
    return reduced(total, np.frompyfunc(multiply, 2, 1)(a[..., None], b[..., None, :, :]), -2)


def _cofactor(matrix: Array, row: int, column: int) -> Value:
    if len(matrix) == 1:
        return like(1, matrix[0, 0])
    minor = _determinant(np.delete(np.delete(matrix, row, 0), column, 1))
    return -minor if (row + column) % 2 else minor


def _determinant(matrix: Array) -> Value:
    return ieee.dot(list(matrix[0]), [_cofactor(matrix, 0, column) for column in range(len(matrix))])


def _inverse(matrix: Array) -> list[list[Value]]:
    determinant, places = _determinant(matrix), range(len(matrix))
    return [[divide(_cofactor(matrix, j, i), determinant) for j in places] for i in places]


def _cholesky(matrix: Array) -> Array:
    # PyTorch reads the lower triangle, but shares the gradient between the two.
    low = np.full(matrix.shape, like(0, matrix[0, 0]), object)
    for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
        rest = op.with_grads(matrix[i, j], [matrix[i, j], matrix[j, i]], [0.5, 0.5])
        rest = rest - ieee.dot(list(low[i, :j]), list(low[j, :j])) if j else rest
        low[i, j] = ieee.sqrt(rest) if i == j else divide(rest, low[j, j])
    return low


def _each_matrix(function: Callable[[Array], Any], x: Array) -> Array:
    if x.shape[-1] > _LARGEST_MATRIX:
        raise NotImplementedError(f"its matrices are larger than {_LARGEST_MATRIX}×{_LARGEST_MATRIX}")
    results = np.array([function(matrix) for matrix in x.reshape(-1, *x.shape[-2:])], object)
    return results.reshape(x.shape[:-2] + results.shape[1:])


def _solve(x: Array, B: Array, left: bool, **_: Any) -> Array:
    inverse = _each_matrix(_inverse, x)
    if B.ndim == 1 or B.shape == x.shape[:-1]:
        B = B[..., None]
    return _matmul(inverse, B) if left else _matmul(B, inverse)


def _solve_triangular(x: Array, B: Array, upper: bool, left: bool, unitriangular: bool) -> Array:
    rows, columns = np.indices(x.shape[-2:])
    x = x.copy()
    x[..., rows > columns if upper else rows < columns] = like(0, x.flat[0])
    if unitriangular:
        x[..., rows == columns] = like(1, x.flat[0])
    inverse = _each_matrix(_inverse, x)
    return _matmul(inverse, B) if left else _matmul(B, inverse)


def _slogdet(x: Array) -> list[Array]:
    determinants = _each_matrix(_determinant, x)
    return [np.frompyfunc(f, 1, 1)(determinants) for f in (ieee.sign, lambda d: ieee.log(abs(d)))]


def _cholesky_factor(x: Array, upper: bool, **_: Any) -> Array:
    return _each_matrix(lambda m: _cholesky(m.T).T if upper else _cholesky(m), x)


def _nonzero(line: Row) -> Row:
    return [~op.equal(x, 0) for x in line]


RULES: dict[str, Callable[..., Any]] = {
    "sum": partial(reduced, total),
    "mean": partial(reduced, mean),
    "prod": partial(reduced, partial(reduce, multiply)),
    "any": partial(reduced, lambda line: reduce(or_, _nonzero(line))),
    "all": partial(reduced, lambda line: reduce(and_, _nonzero(line))),
    "amax": partial(reduced, partial(ieee.extreme, largest=True)),
    "amin": partial(reduced, partial(ieee.extreme, largest=False)),
    "max": partial(_extreme, largest=True),
    "min": partial(_extreme, largest=False),
    "argmax": lambda x, **arguments: _best(x, True, **arguments)[1],
    "argmin": lambda x, **arguments: _best(x, False, **arguments)[1],
    "var": _variance,
    "std": lambda x, **arguments: np.frompyfunc(_root, 1, 1)(_variance(x, **arguments)),
    "linalg_vector_norm": lambda x, ord, dim, **_: reduced(partial(_norm, p=ord), x, dim),
    "_cdist_forward": _distances,
    "logsumexp": partial(reduced, _logsumexp),
    "_softmax": lambda x, dim, **_: _along(x, dim, _softmax),
    "_log_softmax": lambda x, dim, **_: _along(x, dim, _log_softmax),
    "cumsum": lambda x, dim, **_: _along(x, dim, lambda line: list(accumulate(line, add))),
    "cumprod": lambda x, dim, **_: _along(x, dim, lambda line: list(accumulate(line, multiply))),
    "sort": _sort,
    "topk": lambda x, k, dim, largest, **_: _ranks(x, dim, range(k), largest),
    "median": _median,
    "kthvalue": lambda x, k, dim, **_: _ranks(x, dim, [k - 1]),
    "mm": lambda x, mat2, **_: _matmul(x, mat2),
    "bmm": lambda x, mat2, **_: _matmul(x, mat2),
    "mv": lambda x, vec: _matmul(x, vec[:, None]),
    "_linalg_det": partial(_each_matrix, _determinant),
    "_linalg_slogdet": _slogdet,
    "linalg_inv_ex": lambda x, **_: _each_matrix(_inverse, x),
    "_linalg_solve_ex": _solve,
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": _cholesky_factor,
}
