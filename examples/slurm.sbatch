#!/bin/bash
# Trains on several nodes. Its arguments are those of `thinkworld train`:
#
#     sbatch examples/slurm.sbatch paper --data /data/droid --data /data/egodex --out /shared/runs/paper
#
# Submit it from the activated environment. Every node must see the data, the run folder and the folder
# that you submit from.
# Submitting it again resumes the run, on any number of nodes.

#SBATCH --job-name=thinkworld
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=0
#SBATCH --time=48:00:00
# Ten minutes before the time limit, the run ends its step and saves.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# torchrun would otherwise kill the ranks 30 seconds after a signal, which may be in the middle of saving.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
export OMP_NUM_THREADS=1
# The first rank indexes the data. With a cache on each node, every node would do it again while the others wait.
export THINKWORLD_CACHE="${THINKWORLD_CACHE:-$SLURM_SUBMIT_DIR/.thinkworld-cache}"

nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
# When one node fails, the job ends at once and does not idle until the ranks time out.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node=gpu \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${nodes[0]}:29500" \
    -m thinkworld_trainer train "$@"
