"""The Triton backend: the same programs as on the CPU, inside hand-written kernels."""
