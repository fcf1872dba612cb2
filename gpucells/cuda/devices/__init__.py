"""Which GPUs and MIG slices there are, from NVML and CUDA."""
