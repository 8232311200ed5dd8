#!/usr/bin/env bash
# Makes and measures the bundled model: benchmarks/bundled.sh DATA RUNS [UNET]
# DATA holds busi/, breast/ and uclm/, which is only measured on. Training resumes if it is stopped.
# UNET is a model file of compact.toml's recipe. Without it, that network is trained first.
set -euo pipefail
data=$1 runs=$2 unet=${3:-$2/unet/model.onnx} here=$(dirname "$0")
hospitals=("$data/busi" "$data/breast")
mkdir -p "$runs"

[[ $# -ge 3 ]] || uctk train "${hospitals[@]}" --config "$here/compact.toml" --buffer-size 0 -o "$runs/unet"

# The second member holds out what the first has not seen, and the pair is calibrated on that.
python "$here/model_split.py" "$unet" "$data" busi breast > "$runs/split.csv"
uctk train "${hospitals[@]}" --config "$here/second-opinion.toml" --split "$runs/split.csv" \
    --buffer-size 0 -o "$runs/second"
python "$here/round_encoder.py" "$runs/second" "$runs/rounded.safetensors"
uctk export "$unet" "$runs/rounded.safetensors" --no-flips --passes 10 --precision fp16 --int8-weights \
    --images "$data/busi" -o "$runs/pair.onnx"
held_out=("$data" --files "$runs/second/validation/scores.csv" --unpaired empty)
uctk calibrate "${held_out[@]}" --model "$runs/pair.onnx" --one-per-patient -o "$runs/breast-lesion.onnx"

for model in "$unet" "$runs/breast-lesion.onnx"; do
    name=$(basename "$model" .onnx)
    uctk evaluate "${held_out[@]}" --model "$model" --no-report -o "$runs/held-out-$name"
    uctk evaluate "$data/uclm" --model "$model" --no-report -o "$runs/uclm-$name"
done
python "$here/gains.py" "$runs/held-out-$(basename "$unet" .onnx)" "$runs/held-out-breast-lesion"
python "$here/gains.py" "$runs/uclm-$(basename "$unet" .onnx)" "$runs/uclm-breast-lesion" '([A-Z]{4})_'
