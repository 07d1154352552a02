"""Connections to devices, and the logins for them."""
