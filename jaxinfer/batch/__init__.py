"""Resumable jobs: a file of rows in, a file of answers out."""
