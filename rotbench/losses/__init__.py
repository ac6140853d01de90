"""What is under test: the catalogue, traits, and loading and calling a user's loss."""
