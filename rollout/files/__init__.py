"""Reads the files that users write, and the home directory that holds them."""
