"""Held-out evaluation: methods propose kernels, all are timed together, and a report compares them."""
