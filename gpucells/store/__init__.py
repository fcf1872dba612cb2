"""Cached results and checkpoints on disk. It deals in bytes, and knows nothing of what they mean."""
