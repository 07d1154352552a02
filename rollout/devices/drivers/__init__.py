"""Reading and driving devices, one protocol to a module."""
