"""Runs tasks in the right order. `lifecycle.py` is a task's life, and `hooks.py` is how features attach."""
