"""The pytest plugin: ``pytest --nbval --gpucells``."""
