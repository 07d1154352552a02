"""Gathering a plan's inputs from the database, and storing the plan."""
