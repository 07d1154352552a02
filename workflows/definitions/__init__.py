"""This package defines the workflows. Temporal replays this code, so it must be deterministic."""
