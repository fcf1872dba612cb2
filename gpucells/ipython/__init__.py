"""Magics, the gate in front of plain cells, and the routing of output."""
