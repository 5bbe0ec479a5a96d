"""Running a model whose weights or cache lie partly in the host's memory."""
