"""The CPU backend, which compiles a formula and its loops with llvmlite, one pair or pixel per SIMD lane."""
