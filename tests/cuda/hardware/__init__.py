"""Tests for a real GPU. Each also runs on the stand-in or the CPU, as far as it can. See ../README.md."""
