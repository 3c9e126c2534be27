"""Tensor kernels of selfcond: tensors in, tensors out. Each op stands beside its plain reference."""
