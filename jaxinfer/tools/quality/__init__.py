"""How far a cache format or quantized weights move a model's predictions."""
