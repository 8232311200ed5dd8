#!/usr/bin/env bash
# Makes and measures the bundled model: benchmarks/bundled.sh DATA RUNS
# DATA holds busi/ and breast/. Training resumes if it is stopped.
set -euo pipefail
data=$1 runs=$2 recipe=$(dirname "$0")/compact.toml

# Trains on the given folders, then measures the fp16 export on the held-out images.
make_model() {
    local run=$runs/$1 root=$2
    shift 2
    uctk train "$@" --config "$recipe" --buffer-size 0 -o "$run"
    uctk export "$run" --flips --passes 10 --precision fp16 --images "$data/busi" -o "$run/fp16.onnx"
    held_out=("$root" --files "$run/validation/scores.csv" --unpaired empty --model "$run/fp16.onnx")
    uctk evaluate "${held_out[@]}" -o "$run/held-out"
}

# The recipe without BrEaST shows how it does at a hospital that it has never seen.
make_model compact "$data/busi" "$data/busi"
uctk evaluate "$data/breast" --model "$runs/compact/fp16.onnx" -o "$runs/compact/breast"

make_model bundled "$data" "$data/busi" "$data/breast"
uctk calibrate "${held_out[@]}" --one-per-patient --adaptive -o "$runs/breast-lesion.onnx"
