"""OpenAI's and Anthropic's APIs over one `LLM`. It needs the `server` extra."""
