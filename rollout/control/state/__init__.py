"""Read and write a rollout's stored state: its record, its claims, its holds and the halt."""
