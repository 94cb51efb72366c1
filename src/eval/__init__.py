"""Held-out evaluation: every method proposes kernels, all are built and timed together, and a report compares."""
