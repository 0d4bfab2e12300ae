#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8
#SBATCH --time=04:00:00 --signal=USR1@180 --requeue --open-mode=append

srun --wait 120 python train.py -p cells --batch_size 64 --output "logs/cells/job-$SLURM_JOB_ID" --resume
if [ $? -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi   # 128 + SIGUSR1: saved, but not finished
