"""The changes that a worker records. Each runs inside one transaction."""
