"""The activities, which do all the I/O for the workflows."""
