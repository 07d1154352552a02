"""Records what ran on the hardware, and what failed."""
