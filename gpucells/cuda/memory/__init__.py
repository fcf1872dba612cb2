"""GPU memory: measuring it by task and by variable, freeing caches, and copies between devices."""
