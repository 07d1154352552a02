"""Holds a site's live connections: its scheduler, its devices and its image store."""
