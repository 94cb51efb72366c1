"""From a workload to a few kernels, and a table that says which of them runs each M."""
