"""What conditioning costs during generation, measured on a user's own model."""
