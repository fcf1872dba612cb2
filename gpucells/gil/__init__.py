"""Cells that compete for the GIL or for cores: time slices, and OpenMP's threads."""
