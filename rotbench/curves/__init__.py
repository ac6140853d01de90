"""The numbers behind the pictures of `rotbench curves`."""
