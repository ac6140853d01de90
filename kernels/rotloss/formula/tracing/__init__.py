"""Turning PyTorch's operators into the values of a formula."""
