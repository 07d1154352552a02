"""This package connects to devices and logs in to them."""
