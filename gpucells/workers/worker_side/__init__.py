"""What runs inside a worker. It runs one task at a time, so the task has the process to itself."""
