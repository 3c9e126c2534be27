"""What selfcond knows about a transformers model: loading it, its sites, its identity, and patching it."""
