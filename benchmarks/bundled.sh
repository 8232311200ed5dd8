#!/usr/bin/env bash
# Makes and measures the bundled model: benchmarks/bundled.sh DATA RUNS
# DATA holds busi/, breast/ and uclm/, which is only measured on. Training resumes if it is stopped.
set -euo pipefail
data=$1 runs=$2 here=$(dirname "$0")
run=$runs/bundled model=$runs/breast-lesion.onnx
train=(uctk train "$data/busi" "$data/breast" --config "$here/bundled.toml" --buffer-size 0)

# The early stages stay frozen until the decoder has learned enough not to upset them.
"${train[@]}" -o "$run-first"
"${train[@]}" --init "$run-first" --split "$run-first/split.csv" --frozen-stages 0 --learning-rate 7e-4 \
    --seed 43 -o "$run"
git -C "$here" show bc3cd8a:uctk/models/breast-lesion.onnx > "$runs/compact.onnx"

# Both members were trained on the same images, so the rest can calibrate them.
held_out=("$data" --files "$run/validation/scores.csv" --unpaired empty)
python "$here/presence.py" "$run" "$data" "$run/validation/scores.csv" "$runs/large.safetensors"
python "$here/presence.py" "$runs/compact.onnx" "$data" "$run/validation/scores.csv" "$runs/small.safetensors"
uctk export "$runs/large.safetensors" "$runs/small.safetensors" --no-flips --dropout 0.05 --passes 4 --precision fp16 \
    --int8-weights --images "$data/busi" -o "$runs/pair.onnx"
uctk calibrate "${held_out[@]}" --model "$runs/pair.onnx" --one-per-patient --adaptive -o "$model"

# measure NAME MODEL
measure() {
    uctk evaluate "${held_out[@]}" --model "$2" --no-report -o "$runs/held-out-$1"
    uctk evaluate "$data/uclm" --model "$2" --no-report -o "$runs/uclm-$1"
}
measure compact "$runs/compact.onnx"
measure pair "$model"
python "$here/gains.py" "$runs/held-out-compact" "$runs/held-out-pair"
python "$here/gains.py" "$runs/uclm-compact" "$runs/uclm-pair" '([A-Z]{4})_'
