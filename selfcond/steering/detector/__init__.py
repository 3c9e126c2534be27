"""The detector, which is the paper's p(c | x): a concept's best experts score new texts."""

DEFAULT_K = 30  # By default, this many of a table's best experts score a text.
