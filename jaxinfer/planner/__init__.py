"""The memory plan: what fits where, worked out before anything is loaded."""
