"""Tasks in other processes. The modules here are used by both the kernel's side and the worker's."""
