"""This package adapts Slurm to the scheduler interface.

It parses the commands' text, since Slurm's JSON changes with every release and 22.05 has little.
"""
