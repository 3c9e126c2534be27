"""selfcond's kernels, which take and return plain tensors. Each op has a reference in plain torch."""
