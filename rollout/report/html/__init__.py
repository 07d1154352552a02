"""Renders the HTML report, as one file that needs no script and no network."""
