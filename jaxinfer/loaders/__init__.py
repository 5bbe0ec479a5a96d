"""From model files to a model."""
