"""The scalar language that formulas are written in, and their recording as straight-line programs."""
