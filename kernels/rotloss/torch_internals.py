"""Every private PyTorch name that the library uses, so that a new release needs changes in one place only."""

import torch

# The symbols of PyTorch's OpenMP runtime can be found through this file.
LIBRARY_PATH = torch._C.__file__
