"""Reading and writing files, and output for terminals and notebooks. It knows nothing of models."""
