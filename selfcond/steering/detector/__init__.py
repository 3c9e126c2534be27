"""The detector, which is the paper's p(c | x): a linear probe or a table of experts scores new texts."""

DEFAULT_K = 30  # By default, this many of a table's best experts score a text.
