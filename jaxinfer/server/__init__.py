"""The OpenAI API over one `LLM`. It needs the `server` extra."""
