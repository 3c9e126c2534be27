"""Generation: one batched decode loop with a condition, sampling settings and a seed for each row."""
