"""Plans rollouts, with pure functions from the state of a fleet to what happens next."""
