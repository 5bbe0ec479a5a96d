"""Trained drafts: small networks that guess a model's next tokens from its own hidden states."""
