#!/bin/bash
# From the top of the checkout: sbatch examples/impala/impala.sbatch --learners 2
#SBATCH --job-name=impala
#SBATCH --ntasks=8
#SBATCH --cpus-per-task=2
#SBATCH --no-kill
set -euo pipefail

OXCART_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export OXCART_TOKEN

# Apart from the ranks, so that the run outlives any of them. It picks a free port.
exec {broker}< <(exec python -m oxcart broker 0.0.0.0:0)
trap 'kill $!' EXIT
read -r -u "$broker" listening
OXCART_BROKER=$(hostname):${listening##*:}
export OXCART_BROKER

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
  python -m examples.impala "$@"
