"""The response store: Arrow files that scoring memory-maps. docs/store.md has the format."""
