"""Deadlines, cancellation, admission control, threads and worker processes."""
