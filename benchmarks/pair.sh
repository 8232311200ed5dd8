#!/usr/bin/env bash
# Joins a second opinion to a breast model, in under 25 MB, and measures both: benchmarks/pair.sh DATA RUNS MODEL
# DATA holds busi/, breast/ and uclm/, which is only measured on. Training resumes if it is stopped.
set -euo pipefail
data=$1 runs=$2 unet=$3 here=$(dirname "$0")
hospitals=("$data/busi" "$data/breast")
mkdir -p "$runs"

# The second member holds out what the first has not seen, and the pair is calibrated on that.
python "$here/model_split.py" "$unet" "$data" busi breast > "$runs/split.csv"
uctk train "${hospitals[@]}" --config "$here/second-opinion.toml" --split "$runs/split.csv" \
    --buffer-size 0 -o "$runs/second"
python "$here/round_encoder.py" "$runs/second" "$runs/rounded.safetensors"
uctk export "$unet" "$runs/rounded.safetensors" --no-flips --passes 10 --precision fp16 --int8-weights \
    --images "$data/busi" -o "$runs/pair.onnx"
held_out=("$data" --files "$runs/second/validation/scores.csv" --unpaired empty)
uctk calibrate "${held_out[@]}" --model "$runs/pair.onnx" --one-per-patient -o "$runs/calibrated.onnx"

# measure NAME MODEL
measure() {
    uctk evaluate "${held_out[@]}" --model "$2" --no-report -o "$runs/held-out-$1"
    uctk evaluate "$data/uclm" --model "$2" --no-report -o "$runs/uclm-$1"
}
measure alone "$unet"
measure pair "$runs/calibrated.onnx"
python "$here/gains.py" "$runs/held-out-alone" "$runs/held-out-pair"
python "$here/gains.py" "$runs/uclm-alone" "$runs/uclm-pair" '([A-Z]{4})_'
