"""What hardware exists, and what firmware it runs."""
