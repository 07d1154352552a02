"""Implements the command line, which parses arguments, calls the service and prints."""
