"""Where a loss leads: boxes regressed onto targets by gradient descent, with no model and no images."""
