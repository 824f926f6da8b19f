#!/bin/bash
#SBATCH --job-name=plait
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=00:10:00
#
#   sbatch examples/slurm.sh
#
# Each task of a step is a rank, and plait.init() needs no settings to find the others.
set -euo pipefail
PLAIT_TOKEN=$(openssl rand -hex 16) # It keeps other users of the cluster out.
export PLAIT_TOKEN

srun plait bench all_reduce

# Or the tasks are workers, which one program drives.
cluster=cluster-$SLURM_JOB_ID.json
srun plait worker --save-cluster "$cluster" &
workers=$!
while [[ ! -e $cluster ]] && kill -0 $workers; do sleep 0.1; done
python -c "import plait; print(plait.connect('$cluster').devices)"
kill $workers
