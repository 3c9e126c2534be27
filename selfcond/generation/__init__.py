"""Generation for users: `generate` turns prompts into requests, runs them on an engine and decodes them."""
