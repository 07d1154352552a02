"""Provides read-only views of the database."""
