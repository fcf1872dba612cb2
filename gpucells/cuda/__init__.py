"""Streams, events and graphs. Nothing here starts CUDA before a task needs it."""
