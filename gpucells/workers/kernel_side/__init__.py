"""Tasks in workers, from the kernel's side."""
