"""The workflows. Temporal replays this code, so it must be deterministic."""
