"""`jaxinfer doctor`: what this machine has, and whether it computes what every other machine does."""
