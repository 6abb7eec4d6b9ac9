#!/bin/bash
# From the top of the checkout: sbatch examples/impala/impala.sbatch --learners 2
#SBATCH --job-name=impala
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=2
#SBATCH --no-kill
set -euo pipefail

port=$((20000 + SLURM_JOB_ID % 10000))
OXCART_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
OXCART_BROKER=$(hostname):$port
export OXCART_TOKEN OXCART_BROKER

# Apart from the ranks, so that the run outlives any of them.
python -m oxcart broker "0.0.0.0:$port" &
trap 'kill $!' EXIT

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
  python -m examples.impala "$@"
