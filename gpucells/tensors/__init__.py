"""The memory behind tensors and arrays, in torch, CuPy and numpy. None of those is imported early."""
