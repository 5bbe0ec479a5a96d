"""A reader for each kind of input. Each yields `Row`s; `inputs.py` chooses among them."""
