"""The steering methods that the study compares. Each implements `base.Method`."""
