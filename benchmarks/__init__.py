"""`make bench` runs the table in docs/performance.md. dashboard.py and inputs.py run on their own."""
