"""Benchmarks. Each runs ours and its baselines in one process: `python -m bench.NAME --help`."""
