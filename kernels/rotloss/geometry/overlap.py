"""The overlap of two shapes of any kind, and the ratios made of it."""

from typing import NamedTuple

from rotloss.formula import op
from rotloss.formula.elementary import reciprocal
from rotloss.formula.op import Value


def negligible(like: Value) -> float:
    """Return the area or length, in a pair's units, that counts as 0. Larger ones are safe divisors."""
    return op.by_dtype(like, 1e-24, 1e-200)


def epsilon(like: Value) -> float:
    return op.by_dtype(like, 2.0**-23, 2.0**-52)


class Overlap(NamedTuple):
    """Areas, or volumes, in one unit that keeps them in range."""

    shared: Value
    first: Value
    second: Value
    rounding: Value  # a difference of areas that may be no more than rounding
    # The two are one shape, written in two ways. That is a kink, at which the right gradient is none.
    rewritten: Value | None = None

    @property
    def union(self) -> Value:
        return self.first + self.second - self.shared

    def _fills(self, whole: Value) -> Value:
        return (whole - self.shared <= self.rounding) & (self.shared > negligible(whole))

    def at_rest(self, value: Value) -> Value:
        """Return `value`, with a gradient of 0 at a perfect match."""
        perfect = self._fills(self.union)
        if self.rewritten is not None:
            perfect = perfect | self.rewritten
        return op.with_backward(value, [value], lambda upstream: [op.where(perfect, 0, upstream)])

    def share_of(self, whole: Value) -> Value:
        """Divide the overlap by `whole`.

        The result is exactly 1 if the overlap fills it, and 0 if it is empty.
        """
        return op.where(self._fills(whole), 1, self.shared * reciprocal(whole, negligible(whole)))

    @property
    def iou(self) -> Value:
        return self.share_of(self.union)

    @property
    def iof(self) -> Value:
        return self.share_of(self.first)
