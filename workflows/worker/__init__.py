"""Run the worker process, its background loops and the embedded Temporal server."""
