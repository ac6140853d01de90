"""Fit boxes to targets by gradient descent with each loss, without a model or images."""
