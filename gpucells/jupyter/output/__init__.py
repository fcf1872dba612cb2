"""Getting a task's output to its own cell."""
