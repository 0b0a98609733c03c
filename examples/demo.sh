#!/usr/bin/env bash
# The three ways of using gpuselect, and a sweep, with more jobs than GPUs. `make demo` runs this.
set -euo pipefail
cd "$(dirname "$0")"

heading() { printf '\n=== %s\n' "$*"; }
count_gpus() { python -c 'import gpuselect; print(len(gpuselect.rank_gpus()))' 2>/dev/null; }

if [ -n "${GPUSELECT_MACHINE-}" ]; then
    echo "The demo uses the described machine '$GPUSELECT_MACHINE', not real GPUs."
    export GPUSELECT_MACHINE_ANNOUNCED=$GPUSELECT_MACHINE
elif [ "$(python -c 'import gpuselect; print(len(gpuselect.list_gpus()))')" = 0 ]; then
    echo "This machine has no GPU, so the demo uses the bundled machine 'pcie-server'."
    export GPUSELECT_MACHINE=pcie-server GPUSELECT_MACHINE_ANNOUNCED=pcie-server
fi
gpus=$(count_gpus)
if [ "$gpus" = 0 ]; then
    echo "No GPU is free now, so the demo uses the bundled machine 'pcie-server'."
    export GPUSELECT_MACHINE=pcie-server GPUSELECT_MACHINE_ANNOUNCED=pcie-server
    gpus=$(count_gpus)
fi

heading "1. with claim_best_gpu(): $((gpus + 2)) scripts compete, and two must wait"
for number in $(seq $((gpus + 2))); do
    python -c '
import sys, time
from gpuselect import claim_best_gpu

with claim_best_gpu(label=sys.argv[1]) as gpu:
    sys.stdout.write(f"{sys.argv[1]} runs on GPU {gpu.index} ({gpu.name})\n")
    sys.stdout.flush()
    time.sleep(3)
' "script-$number" &
    scripts+=($!)
done
sleep 2
gpuselect status
for pid in "${scripts[@]}"; do wait "$pid"; done

heading "2. gpuselect mpirun: each rank is pinned, and its memory is shown"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
if [ -n "${GPUSELECT_MACHINE-}" ]; then
    program=(sh -c 'echo "rank $OMPI_COMM_WORLD_RANK sees GPU $CUDA_VISIBLE_DEVICES"')
else
    program=(python mpi_allocate.py)
fi
gpuselect mpirun -n 3 --oversubscribe "${program[@]}"

heading "3. The launcher hook: a job script gets CUDA_VISIBLE_DEVICES"
./job.sh gpuselect status

heading "4. gpuselect submit: a sweep of $((gpus + 2)) jobs, of which one fails"
# The demo's jobs are kept apart from your own.
GPUSELECT_JOBS_DIR=$(mktemp -d)
export GPUSELECT_JOBS_DIR
trap 'rm -rf "$GPUSELECT_JOBS_DIR"' EXIT
for seed in $(seq $((gpus + 2))); do
    echo "sleep 0.5; echo seed $seed on GPU \$CUDA_VISIBLE_DEVICES; test $seed != 2"
done | gpuselect submit --label demo -f - >"$GPUSELECT_JOBS_DIR/ids"
gpuselect wait --label demo || echo "wait exits with $?, since a job failed"
gpuselect jobs
gpuselect logs "$(head -1 "$GPUSELECT_JOBS_DIR/ids")"
