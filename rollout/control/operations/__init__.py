"""Apply the changes that an operator asks for. Each runs inside one transaction."""
