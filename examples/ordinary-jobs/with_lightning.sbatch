#!/bin/bash
#SBATCH --job-name=lightning
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --signal=SIGUSR1@90
srun "${PYTHON:-python}" with_lightning.py
