"""Database connections, transactions and the schema."""
