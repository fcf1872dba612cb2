"""The state of modules, which a worker must see as the kernel does."""
