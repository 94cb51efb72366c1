"""Which problems to measure, and which kernels on each."""
