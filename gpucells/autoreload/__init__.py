"""`%autoreload` while tasks run: each keeps the code that it started with."""
