"""The machinery behind `rotloss.fuse`: it records each call of a function and finds the kernel for it."""
