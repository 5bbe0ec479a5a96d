"""The requests and replies of OpenAI's and Anthropic's APIs, for the server and for batch files. No JAX is imported."""
