"""Plain types. No I/O."""
