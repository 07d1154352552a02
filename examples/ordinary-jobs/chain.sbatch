#!/bin/bash
#SBATCH --job-name=chain
#SBATCH --dependency=singleton
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@60
# Submit this several times. Each link goes on from the checkpoint of the one before it.
srun "${PYTHON:-python}" chain.py
