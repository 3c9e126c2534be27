"""A condition for each request inside stock vLLM. No other package imports vLLM."""
