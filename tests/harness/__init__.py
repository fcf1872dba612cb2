"""Drives real kernels as JupyterLab does. See ../README.md."""
