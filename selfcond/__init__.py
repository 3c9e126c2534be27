"""Find a language model's expert units for a concept, and overwrite them to steer its text."""
