# The jobs beside this file are ordinary ones, and this rule is all that lets them be moved.
# To run a whole rollout under them, see "Try it with real jobs" in docs/slurm.md.
scheduler:
  kind: slurm
  rules:
    - match: {partition: train}
      movable: true
