"""From snapshots to text."""
