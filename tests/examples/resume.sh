#!/usr/bin/env bash
# resume.sh PROGRAM [FLAG...]: a run of a training example that Ctrl-C stops, and that is then resumed, must end with the
# same bits as one that was left alone. Neither a forgotten --resume nor other data may spoil it.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

# refuses MESSAGE [flags]
refuses() {
  if "$program" "${@:2}" >"$folder/log" 2>&1 || ! grep -qF -e "$1" "$folder/log"; then
    echo "with ${*:2}, expected the error \"$1\", but got: $(cat "$folder/log")" && exit 1
  fi
}

program=$1
if [[ $program == *train_gpt ]]; then
  data=$folder/text
  cp "$0" "$data"
  set -- "$@" --text "$data" --layers 1 --width 32 --heads 1 --context 16 --batch-size 4 --dropout 0.1 \
    --steps 1000 --eval-every 150 --length 20
  refuses "the text has 0 bytes" --out "$folder/none" --text "$(mktemp -p "$folder")"
else
  for part in train t10k; do # 32 images, whose pixels are any bytes
    { printf '\0\0\10\3\0\0\0\40\0\0\0\34\0\0\0\34' && head -c $((32 * 28 * 28)) "$program"; } >"$folder/$part-images-idx3-ubyte"
    { printf '\0\0\10\1\0\0\0\40' && printf '\0\3\7\11%.0s' {1..8}; } >"$folder/$part-labels-idx1-ubyte"
  done
  data=$folder/train-images-idx3-ubyte
  length=(--epochs 41)
  if [[ $program == *train_diffusion ]]; then length=(--steps 150 --sampling-steps 1); fi
  set -- "$@" --data "$folder" --width 2 --batch-size 2 --lr 0.01 "${length[@]}"
fi
"$@" --out "$folder/whole"

mkfifo "$folder/output"
for _ in {1..10}; do # on a busy machine the run may end before the signal comes
  "$@" --out "$folder/parts" --overwrite >"$folder/output" &
  sent=no status=0
  while read -r line; do
    if [[ $line == *"  step "* && $sent == no ]] && kill -INT $!; then sent=yes; fi
  done <"$folder/output"
  wait $! || status=$?
  if [[ $status != 0 ]]; then break; fi
done
if [[ $status != 130 ]]; then echo "the interrupted run gave status $status" && exit 1; fi

refuses "cannot resume with --width 12" --resume --out "$folder/parts" --width 12
refuses "checkpoint.safetensors to resume" --resume --out "$folder/none"
refuses "--lr must be from 0" --out "$folder/none" --lr nan
refuses "Add --overwrite to replace it, or --resume" "${@:2}" --out "$folder/parts"
refuses "excludes" --resume --overwrite --out "$folder/parts"
mkdir "$folder/model"
cp "$folder/whole/model.safetensors" "$folder/model"
refuses "model.safetensors is there from an earlier run" "${@:2}" --out "$folder/model"

# The last bytes are pixels, or text that is held out.
cp "$data" "$folder/original"
{ head -c -5 "$folder/original" && printf other; } >"$data"
refuses "was trained on other data" --resume --out "$folder/parts"
cp "$folder/original" "$data"

# A checkpoint of kiln 0.1 has only the first digest, and no --muon-lr.
mkdir "$folder/old"
LC_ALL=C sed 's/"data\.1":/"unused":/; s/"--muon-lr":"0"/"never-set":"0"/' "$folder/parts/checkpoint.safetensors" >"$folder/old/checkpoint.safetensors"
grep -qa '"unused":' "$folder/old/checkpoint.safetensors"
"$program" --resume --out "$folder/old"
cmp "$folder/whole/model.safetensors" "$folder/old/model.safetensors"

"$program" --resume --out "$folder/parts"
cmp "$folder/whole/checkpoint.safetensors" "$folder/parts/checkpoint.safetensors"
cmp "$folder/whole/model.safetensors" "$folder/parts/model.safetensors"
