"""Conditions, and forcing them on a model."""
