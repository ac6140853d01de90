"""The Triton kernels: loads, loops, sums and stores around the programs that they are given.

A matrix is (pointer, row stride, column stride). A loop whose bounds are known only at run time is a
`while` loop, which the interpreter of every supported Triton can run. Compile-time arguments come last,
and the very last is WAVE, the number of threads in a warp.
"""
