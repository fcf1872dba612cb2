"""A task's private namespace, and the runner of its statements."""
