"""Gather a plan's inputs from the database, and store the plan."""
