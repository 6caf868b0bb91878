"""Functions to minimise, one family a file."""
