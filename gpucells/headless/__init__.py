"""Ways to use gpucells outside a front end."""
