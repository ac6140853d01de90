"""Several commands' results side by side: `rotbench report`."""
