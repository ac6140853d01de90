"""The losses under test: the catalogue, the traits, and loading and calling a user's loss."""
