"""From what a user names to conditions: concepts, tables, saved conditions, tuned k and served folders."""
