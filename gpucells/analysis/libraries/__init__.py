"""What is known about libraries: one description per package, and the means to look things up in them."""
