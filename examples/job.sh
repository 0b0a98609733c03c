#!/usr/bin/env bash
# A job script that holds one GPU across several steps: examples/job.sh python examples/train.py
set -euo pipefail

GPUSELECT_REQUEST="--min-free 1GiB --timeout 2h --label job.sh"
. gpuselect-hook.sh

echo "this script has GPU $CUDA_VISIBLE_DEVICES"
"$@"

# The claim would end with the script anyway; this frees the GPU early, for steps that need none.
gpuselect_release
echo "released"
