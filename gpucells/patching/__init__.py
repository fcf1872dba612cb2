"""Changes to other libraries, and the means to undo them."""
