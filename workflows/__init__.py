"""Temporal: workflows, their activities, the worker and the embedded server."""
