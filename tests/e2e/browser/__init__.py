"""Tests in a real JupyterLab or Notebook 7, in Chromium. See ../README.md."""
