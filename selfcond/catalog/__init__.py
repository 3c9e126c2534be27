"""Naming conditions: from a file, a concept or a name in a request to the condition that it means."""
