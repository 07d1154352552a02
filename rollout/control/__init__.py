"""This package keeps rollouts in SQL: their plans, their state, and every change to it."""
