"""Speed and memory targets. Run one as `python -m benchmarks.NAME`: it exits 1 on a miss."""
