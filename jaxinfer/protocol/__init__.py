"""The requests and replies of OpenAI's API, for the server and for batch files. Nothing here imports JAX."""
