"""The activities in this package do all the I/O for the workflows."""
