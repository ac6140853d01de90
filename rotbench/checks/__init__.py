"""The checks of `rotbench verify`. These modules return plain records and print nothing."""
