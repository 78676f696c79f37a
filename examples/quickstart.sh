#!/usr/bin/env bash
# Trains torchvision's ResNet-50 at half its memory, and compares the run with plain PyTorch's.
# It needs `lowtide` and a `python` with torchvision. Arguments go to `lowtide train`.
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

echo "Saving ResNet-50 as TorchScript..."
python "$(dirname "$0")/../models/examples.py" resnet50 --size full -o "$folder" >/dev/null
cd "$folder"
mv resnet50-full.pt resnet50.pt

command=(lowtide train resnet50.pt --input 16x3x224x224:channels_last --target 16:int64:0..1000
  --budget 50% --steps 3 --verify --deterministic "$@")
printf '\n$ %s\n\n' "${command[*]}"
"${command[@]}"
