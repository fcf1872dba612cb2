"""Each library's global random generator, made to answer with the current cell's own."""
