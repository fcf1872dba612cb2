"""Inside IPython: magics, the gate in front of plain cells, output routing and comms."""
