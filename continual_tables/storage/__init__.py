"""Which run this is, and its records and checkpoints."""
