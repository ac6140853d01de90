"""Training one run: targets, objective, optimiser, and the state of a user's loss."""
