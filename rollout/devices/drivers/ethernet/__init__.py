"""This package has the drivers for Ethernet switches, one for each platform."""
