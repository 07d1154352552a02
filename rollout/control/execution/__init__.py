"""Record the changes that a worker makes. Each runs inside one transaction."""
