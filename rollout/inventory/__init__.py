"""The facts, in SQL."""
