"""The Triton kernels: loads, loops, sums and stores around the programs that they are given.

A matrix is (pointer, row stride, column stride). Loops are `while` loops, which the interpreter
of every supported Triton can run with bounds known only at run time. Every kernel's last argument is
WAVE, the number of threads in a warp.
"""
