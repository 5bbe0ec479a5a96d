"""The decoder and the model families."""
