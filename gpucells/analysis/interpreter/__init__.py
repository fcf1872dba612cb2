"""An abstract interpreter: from a cell's source and the live objects to its claims."""
