"""The hardware, and batches on it."""
