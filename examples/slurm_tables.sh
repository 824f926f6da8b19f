#!/bin/bash
#SBATCH --job-name=recommender
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:20:00
#
#   sbatch examples/slurm_tables.sh examples/recommender.py
#
# A parameter server and a trainer on each node. Submit it from a folder that all nodes share.
set -euo pipefail
PLAIT_TOKEN=$(openssl rand -hex 16)
export PLAIT_TOKEN
one_on_each_node=(srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --overlap)

cluster=servers-$SLURM_JOB_ID.json
"${one_on_each_node[@]}" plait worker --job ps --data-dir checkpoints --save-cluster "$cluster" &
servers=$!
while [[ ! -e $cluster ]] && kill -0 $servers; do sleep 0.1; done

MASTER_ADDR=$(scontrol show hostnames | head -n 1)
export MASTER_ADDR MASTER_PORT=$((10000 + SLURM_JOB_ID % 10000))
# shellcheck disable=SC2016
"${one_on_each_node[@]}" bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python "$@"' \
  trainer "$@" --cluster "$cluster"
kill $servers
