"""Defines the plain types that every other package shares. Nothing here does I/O."""
