"""Owns the scheduler's state and carries out its instructions."""
