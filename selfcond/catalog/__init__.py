"""Naming conditions: from a file, a concept or a name in a request to the condition that it means.

A command names files and concepts in `Sources`, and a server finds names in the folder of a `Catalog`.
Both make an `Entry` of each name, and `resolving.resolve` turns entries and recipes into conditions.
"""
