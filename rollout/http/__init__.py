"""Serves the use cases over HTTP, and calls them from another machine. It holds no rules.

`routes.py` lists the routes. Both sides read each one's arguments and result from the use case's
own signature (`signatures.py`), so they can't drift apart. `client.py` needs only the core
install. The server, which begins at `server.py`, needs the extra `api`.
"""
