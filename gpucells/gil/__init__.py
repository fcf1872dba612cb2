"""Cells that compete for the GIL or for cores: turns at the GIL, and OpenMP's threads."""
