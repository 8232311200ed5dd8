#!/usr/bin/env bash
# Measures --views, adapt --no-labels and a second opinion: benchmarks/new_hospital.sh DATA REFERENCE RUNS
# DATA holds busi/, breast/ and uclm/. REFERENCE holds unet-effb2-busi.pth and the split.csv of its training.
set -euo pipefail
data=$1 reference=$2 runs=$3 here=$(dirname "$0")
model=$runs/reference.onnx
mkdir -p "$runs"

# evaluate NAME FOLDER OPTION...
evaluate() {
    uctk evaluate "$data/$2" --no-report -o "$runs/$1" "${@:3}"
}

# Prints a table of every second image (odd), or of the images of every second patient (halves).
odd() {
    (cd "$data/breast" && echo path && ls -- *.jpg | awk "NR % 2 == $1")
}
halves() {
    (cd "$data/uclm" && echo path && ls images/* | awk -F '[/_]' "\$2 != last { n++; last = \$2 } n % 2 == $1")
}
side() {
    awk -F , -v side="$1" 'NR == 1 || $2 == side { print $1 }' "$reference/split.csv"
}

# without_labels FOLDER PATIENT_PATTERN: fits to the images of FOLDER-fit.csv, and measures on FOLDER-test.csv.
without_labels() {
    time uctk adapt "$model" "$data/$1" --no-labels --files "$runs/$1-fit.csv" --group-pattern "$2" -o "$runs/$1"
    evaluate "$1-before" "$1" --files "$runs/$1-test.csv" --model "$model"
    evaluate "$1-after" "$1" --files "$runs/$1-test.csv" --model "$runs/$1/model.onnx"
    python "$here/gains.py" "$runs/$1-before" "$runs/$1-after" "$2"
}

[[ -e $model ]] || uctk export "$reference/unet-effb2-busi.pth" --encoder tu-efficientnet_b2 --grey -o "$model"

evaluate ten-passes breast --model "$model"
evaluate views breast --model "$model" --views
python "$here/gains.py" "$runs/ten-passes" "$runs/views"

odd 1 > "$runs/breast-fit.csv"
odd 0 > "$runs/breast-test.csv"
without_labels breast '(case\d+)'

halves 1 > "$runs/uclm-fit.csv"
halves 0 > "$runs/uclm-test.csv"
without_labels uclm '([A-Z]{4})_'

side train > "$runs/busi-fit.csv"
side val > "$runs/busi-test.csv"
without_labels busi '(.*)'

uctk train "$data/busi" --files "$reference/split.csv" --split "$reference/split.csv" --frozen --size 160 \
    --augment faint,scanner -o "$runs/second"
[[ -e $runs/pair.onnx ]] || uctk export "$model" "$runs/second" -o "$runs/pair.onnx"
evaluate pair breast --model "$runs/pair.onnx"
python "$here/gains.py" "$runs/ten-passes" "$runs/pair"
