"""Tracks what hardware exists, and what firmware it runs."""
