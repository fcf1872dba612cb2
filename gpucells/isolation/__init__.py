"""State that Python or a library keeps once per process or thread, made safe for cells side by side."""
