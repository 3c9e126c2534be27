"""The engine: the runner, and the decode loop with its attention, cache and lean blocks."""
