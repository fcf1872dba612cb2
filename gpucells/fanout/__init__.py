"""`--map` and `--scatter`: one cell, run as many items."""
