"""This package reads and drives devices, with one protocol or resource to a module."""
