#!/bin/bash
#SBATCH --comment="rollout:movable signal=none group=pretrain min_replicas=2 restart=30m"
#SBATCH --open-mode=append
# One replica of a torchft job. Start torchft's lighthouse as below, then submit this three times.
#
#   pip install torch==2.13.0 torchft==0.2.0 numpy 'opentelemetry-sdk==1.39.*'
#   torchft_lighthouse --min_replicas 2 --join_timeout_ms 500 --heartbeat_timeout_ms 2000
#   export TORCHFT_LIGHTHOUSE=http://HOST:29510
exec "${PYTHON:-python}" train.py
