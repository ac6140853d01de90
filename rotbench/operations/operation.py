"""One record for an operation on given inputs. `verify` compares its whole result, and `speed` a sample."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Works = dict[str, Callable[[], Any]]


class Comparison(NamedTuple):
    """Three arrays of one shape."""

    right: NDArray[np.bool_]
    expected: NDArray
    got: NDArray


class Mismatch(NamedTuple):
    place: list[int]
    expected: str
    got: str


def array(result: Any) -> NDArray:
    """Return a result as an array, with floating-point numbers in float64."""
    if not isinstance(result, Tensor):
        return np.asarray(result)
    result = result.detach().cpu()
    return (result.double() if result.is_floating_point() else result).numpy()


def same_numbers(ours: Any, theirs: Any) -> bool:
    return bool(np.isclose(array(theirs), array(ours), rtol=2e-3, atol=1e-3).mean() >= 0.999)


def same_indices(ours: Any, theirs: Any) -> bool:
    return len(np.setxor1d(array(ours), array(theirs))) <= len(ours) // 1000


class Operation(NamedTuple):
    name: str
    run: Callable[[], Any]
    # It takes a result, a tolerance, and whether a sample of the rows is enough.
    compare: Callable[[Any, float, bool], Iterable[Comparison]]
    baselines: Callable[[], Works] = dict  # other ways to do the same work with rotloss or PyTorch
    peers: Callable[[], Works] = dict  # the other libraries that are installed, with their inputs converted
    agrees: Callable[[Any, Any], bool] = same_numbers  # whether a baseline's or a peer's result is the same

    def check(self, tolerance: float, sample: bool = False) -> tuple[int, Mismatch | None]:
        """Run it. Return how many numbers were compared with the reference, and the first that is wrong."""
        compared = 0
        for right, expected, got in self.compare(self.run(), tolerance, sample):
            compared += right.size
            for place in np.argwhere(~right)[:1].tolist():
                return compared, Mismatch(place, str(expected[tuple(place)]), str(got[tuple(place)]))
        return compared, None


def chosen_rows(count: int, sample: bool, wanted: int) -> NDArray[np.intp]:
    return np.unique(np.linspace(0, count - 1, wanted).astype(int)) if sample else np.arange(count)


def equal(expected: Any, got: Any) -> Comparison:
    expected, got = array(expected), array(got)
    return Comparison(expected == got, expected, got)


def close(expected: NDArray, got: Any, tolerance: float) -> Comparison:
    got = array(got)
    return Comparison(abs(got - expected) <= tolerance * np.maximum(abs(expected), 1), expected, got)


def decided_by(margin: NDArray, got: NDArray[np.bool_], tolerance: float) -> Comparison:
    """Require `got` to be true exactly where `margin` is positive.

    A margin within the tolerance of 0 may go either way.
    """
    return Comparison((got == (margin > 0)) | (abs(margin) <= tolerance), margin > 0, got)


def installed(module: str) -> Any:
    with suppress(ImportError):
        return import_module(module)
    return None
