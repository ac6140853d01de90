"""What `rotbench speed` and `rotbench gate` measure. These modules return plain records and print nothing."""
