"""Tables, file formats, the plots' canvas, atomic writes and progress."""
