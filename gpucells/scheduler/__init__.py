"""A pure state machine: events in, instructions out. No threads, clock or CUDA."""
