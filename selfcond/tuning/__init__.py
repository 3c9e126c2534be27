"""Tuning k, and the library calls behind the commands `tune`, `steer` and `evaluate`."""
