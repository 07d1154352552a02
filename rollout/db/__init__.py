"""Provides database connections, transactions and the schema."""
