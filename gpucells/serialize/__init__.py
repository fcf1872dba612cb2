"""Pickles and fingerprints, for the cache, checkpoints and workers."""
