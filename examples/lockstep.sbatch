#!/usr/bin/env bash
# Runs Lockstep as a Slurm job, one rank for each GPU. The arguments are Lockstep's:
#   sbatch lockstep.sbatch serve MODEL --host 0.0.0.0 --api-key-file keys
#   sbatch --nodes=2 lockstep.sbatch generate MODEL --input requests.jsonl --output answers.jsonl
# LOCKSTEP names the program, if it is not on the PATH.
#SBATCH --job-name=lockstep
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
# Two minutes before the time limit, a server finishes its requests and exits. B: sends the signal
# to this script's process, which exec turns into the launcher, and that passes it on to the ranks.
#SBATCH --signal=B:USR1@120

# Unbound, every rank sees all GPUs, as NCCL needs, and takes the cores nearest to its own.
command=("${LOCKSTEP:-lockstep}" "$@")
if [[ $(srun --mpi=list 2>&1) == *pmix* ]]; then
    exec srun --mpi=pmix --kill-on-bad-exit --cpu-bind=none --gpu-bind=none "${command[@]}"
fi
exec mpirun --bind-to none "${command[@]}"
