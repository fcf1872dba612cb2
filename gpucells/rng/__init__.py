"""Random numbers: each task has generators of its own, and gets the sequence of a run top to bottom."""
