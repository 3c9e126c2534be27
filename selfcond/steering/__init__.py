"""`steer` and `evaluate`: the search for a condition, its measures and its judges."""
