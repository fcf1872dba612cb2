"""`--cache`. A stale hit is the worst outcome, so whatever is unsure is a miss."""
