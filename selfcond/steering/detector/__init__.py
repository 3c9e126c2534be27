"""The paper's p(c | x): a concept's best experts read new texts."""

READERS = 30  # experts that read a text, by default
