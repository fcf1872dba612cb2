"""Live objects: their kinds, what they reach, and whether they have changed."""
