"""Speculation with a second network: a small model, or a draft that was trained on the target's hidden states."""
