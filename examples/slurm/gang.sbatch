#!/bin/bash
#SBATCH --comment="rollout:movable signal=B:USR1 restart=5m"
#SBATCH --open-mode=append
# A gang job that rollout may move: sbatch -N2 gang.sbatch NAME
# Each step hashes the last one on every node, so a step lost or done twice changes NAME.result.
set -euo pipefail
name=$1 step=0 value=start

save() {
  echo "$step $value" > "$name.checkpoint"
  scontrol update "job=$SLURM_JOB_ID" "comment=$(squeue -h -j "$SLURM_JOB_ID" -o %k) rollout:checkpointed"
  exit 0  # or wait here: rollout requeues it either way
}
trap 'asked=yes' USR1

[ -e "$name.checkpoint" ] && read -r step value < "$name.checkpoint"
while [ "$step" -lt "${STEPS:-100}" ]; do
  [ -n "${asked:-}" ] && save
  value=$(srun sh -c 'echo "$0 $SLURM_PROCID" | sha256sum' "$value" | sort | sha256sum | cut -c1-64)
  step=$((step + 1))
  touch "$name.running"
  sleep "${PACE:-1}"
done
echo "$step $value" > "$name.result"
