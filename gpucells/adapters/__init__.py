"""Everything that knows about torch, CuPy, NVML, numpy or matplotlib. None is imported early."""
