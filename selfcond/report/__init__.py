"""The atlas: one HTML page about many concepts' experts."""
