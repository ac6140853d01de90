"""Turning a function in plain PyTorch into a formula, by running it once on a few pairs."""
