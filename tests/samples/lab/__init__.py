"""A small research code base, for tests of which cells overlap."""
