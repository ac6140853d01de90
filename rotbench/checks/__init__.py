"""What `rotbench verify` measures. These modules return plain records and print nothing."""
