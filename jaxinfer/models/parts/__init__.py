"""The mixers and feed-forward networks that layers are made of, one in each file."""
