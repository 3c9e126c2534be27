"""The plugin that gives each request in vLLM its own condition. No other package imports vLLM."""
