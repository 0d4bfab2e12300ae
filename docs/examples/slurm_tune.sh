#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=4 --cpus-per-task=32 --time=04:00:00 --requeue
set -eu
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
head=$SLURMD_NODENAME
workers=$((SLURM_JOB_NUM_NODES - 1))

ray start --head --port 6379 --num-cpus "$SLURM_CPUS_PER_TASK" --include-dashboard=false --disable-usage-stats
srun --nodes "$workers" --ntasks "$workers" --cpus-per-task "$SLURM_CPUS_PER_TASK" --exclude "$head" \
    ray start --address "$head:6379" --num-cpus "$SLURM_CPUS_PER_TASK" --block &

# A job on one node needs only this line, without --address. Slurm stops Ray when the job ends.
efficientdet tune --data /shared/cells --output /shared/search --trials 64 --address 127.0.0.1:6379 --resume --max_time 3h50m
