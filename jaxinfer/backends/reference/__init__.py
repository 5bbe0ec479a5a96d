"""Each op in plain XLA or NumPy. These define the results."""
