"""Generated pairs of boxes."""
