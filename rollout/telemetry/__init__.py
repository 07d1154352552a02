"""What ran on the hardware, and what failed."""
