#!/usr/bin/env bash
# Builds monokernel, runs every GPU test, and prints the benchmark table and a profile. It needs no network.
#
# The environment must have the dependencies, the build requirements and the test and bench extras.
# Arguments replace the default ones of `monokernel bench`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU")'
python -m pip install -q --no-build-isolation --no-deps -e .
python -m monokernel info
status=0
# Two processes' grids may each get part of an AMD card, and then neither is resident.
python -m pytest -q -m gpu -n "$(python -c 'import torch; print(0 if torch.version.hip else 4)')" || status=$?
[ $# -gt 0 ] || set -- qwen3-0.6b llama-1b qwen3-1.7b dense-2b llama-8b gpt-oss-20b qwen3-30b-a3b qwen3.5-27b
python -m monokernel bench --device cuda "$@"
python -m monokernel profile --device cuda llama-1b
exit $status
