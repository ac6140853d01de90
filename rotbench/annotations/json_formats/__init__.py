"""The JSON formats, which are recognised by their keys."""
