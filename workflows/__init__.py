"""This package holds all Temporal code: workflows, activities, the worker and embedded server."""
