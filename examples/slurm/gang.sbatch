#!/bin/bash
#SBATCH --comment="rollout:movable signal=B:USR1 restart=5m"
#SBATCH --open-mode=append
# A gang job that rollout may move. Submit it with: sbatch -N2 gang.sbatch NAME
# Each step hashes the previous step's result on every node. NAME.steps lists the finished steps.
set -euo pipefail
name=$1 step=0 value=start

save() {
  echo "$step $value" > "$name.checkpoint"
  scontrol update "job=$SLURM_JOB_ID" "comment=$(squeue -h -j "$SLURM_JOB_ID" -o %k) rollout:checkpointed"
  sleep infinity  # wait to be requeued; exiting would start any jobs that depend on this one
}
trap 'asked=yes' USR1

[ -e "$name.checkpoint" ] && read -r step value < "$name.checkpoint"
while [ "$step" -lt "${STEPS:-100}" ]; do
  [ -n "${asked:-}" ] && save
  value=$(srun sh -c 'echo "$0 $SLURM_PROCID" | sha256sum' "$value" | sort | sha256sum | cut -c1-64)
  step=$((step + 1))
  echo "$step" >> "$name.steps"
  sleep "${PACE:-1}"
done
echo "$step $value" > "$name.result"
