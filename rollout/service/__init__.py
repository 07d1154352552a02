"""Implements the use cases. The command line and the Python API call these, and hold no rules.

`site.py` is the entry point, and has one attribute for each resource module. A use case checks the
caller's role (`roles.py`), checks the request, writes the change and its record in one transaction,
and then wakes the workflow (`context.py`).
"""
