"""An OpenAI-compatible server over the decode loop, with a condition for each request."""
