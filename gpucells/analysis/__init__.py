"""From source code to the names, objects and files that a cell may touch."""
