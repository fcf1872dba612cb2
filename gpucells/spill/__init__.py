"""`GPUCells.spill`: idle variables' GPU memory waits on the host while a task needs the room."""
