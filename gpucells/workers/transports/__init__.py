"""How messages and memory get to a worker: a child process, or a Ray actor."""
