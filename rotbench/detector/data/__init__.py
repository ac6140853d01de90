"""Training images: reading a data set, and making tiles, crops and batches from it."""
