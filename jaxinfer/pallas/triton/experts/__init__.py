"""Mixtures of experts: the router, the sort, and the grouped products."""
