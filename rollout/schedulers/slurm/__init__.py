"""Slurm, through its commands: its JSON changes with every release, and 22.05 has little."""
