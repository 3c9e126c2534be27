"""What a condition does and what it costs: the measures that `evaluate`, `steer` and `tune` share."""
