"""The CPU backend: Numba loops around a formula's arithmetic, one pair or pixel per SIMD lane."""
