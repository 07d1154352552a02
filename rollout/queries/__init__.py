"""Read-only views of the database."""
