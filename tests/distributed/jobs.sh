#!/usr/bin/env bash
# Starts the jobs of the distributed tests, with Open MPI's mpirun:
#   jobs.sh suite PROGRAM RANKS DEVICE TRANSPORT
#   jobs.sh faults PROGRAM DEVICE TRANSPORT
#   jobs.sh resume PROGRAM
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
export OMP_NUM_THREADS=1
export ASAN_OPTIONS=detect_leaks=0 # Open MPI keeps memory to the end

skip() { echo "skipped: $*" && exit 77; }
fail() { echo "FAILED: $*" && cat "$folder/log" && exit 1; }

# require RANKS DEVICE TRANSPORT PROGRAM
require() {
  if (($1 > 1)); then
    [[ ${KILN_TEST_MPI:-ON} == ON && $(mpirun --version 2>&1) =~ Open\ ?(MPI|RTE) ]] || skip "no Open MPI"
  fi
  if [[ $2 == cuda ]]; then
    [[ $(ldd "$4") == *libcublas* ]] || skip "no CUDA"
    nvidia-smi -L >/dev/null 2>&1 || skip "no GPU"
  fi
  if [[ $3 == nccl ]]; then [[ $(ldd "$4") == *libnccl* ]] || skip "no NCCL"; fi
}

# launch RANKS PROGRAM [args]
# NCCL refuses ranks that share a GPU, unless it takes them to be on different machines. It then joins them by sockets.
launch() {
  local share=''
  if (($1 > $(nvidia-smi -L 2>/dev/null | wc -l))); then
    # shellcheck disable=SC2016
    share='NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1'
  fi
  timeout 200 mpirun -n "$1" --bind-to none --oversubscribe --allow-run-as-root \
    bash -c "$share exec \"\$@\"" bash "${@:2}"
}

suite() {
  require "$2" "$3" "$4" "$1"
  if (($2 == 1)); then "$1" "$3" "$4" --gtest_brief=1; else launch "$2" "$1" "$3" "$4" --gtest_brief=1; fi
}

# ends_with PATTERN PROGRAM [args]: two ranks must fail, with a message, long before `launch` gives up.
ends_with() {
  local status=0
  launch 2 "${@:2}" >"$folder/log" 2>&1 || status=$?
  if ((status == 0 || status == 124)) || ! grep -qE -e "$1" "$folder/log"; then
    fail "${*:3}: expected \"$1\" and a failure, but got the status $status and:"
  fi
  echo "${*:3}: $(grep -m 1 -E -e "$1" "$folder/log")"
}

faults() {
  require 2 "$2" "$3" "$1"
  launch 2 "$@" none >"$folder/log" 2>&1 || fail "a sound job failed"
  ends_with 'rank 1 .* signal 9' "$@" is_killed
  ends_with "a fault of rank 1's own" "$@" throws
  ends_with 'rank 1 has another model: it has the parameter "weight", f32 \[3, 4\]' "$@" has_another_model
  ends_with 'rank 0 is starting a pass of 10 batches.*rank 1 is starting a pass of 11' "$@" has_other_data
  ends_with 'the ranks are out of step' "$@" takes_another_step
  if [[ $3 == nccl ]]; then # a graph's sums do not meet on the host
    ends_with 'NCCL on rank 0 has waited 15 s' "$@" hangs
  else
    ends_with 'rank 1 did not come within 3 s' "$@" hangs
    ends_with 'rank 0 is summing 2 gradients.*but rank 1 is ending the job' "$@" ends_early
    ends_with 'but rank 1 is summing f32 \[2, 4\]' "$@" sums_more
  fi
}

# A job of which one rank is killed, and which is then resumed, must end with the bits of one that was left alone.
resume() {
  require 2 cpu mpi "$1"
  local part job victim epochs status=0 program=$1
  for part in train t10k; do # 35 images, whose pixels are any bytes
    { printf '\0\0\10\3\0\0\0\43\0\0\0\34\0\0\0\34' && head -c $((35 * 28 * 28)) "$program"; } >"$folder/$part-images-idx3-ubyte"
    { printf '\0\0\10\1\0\0\0\43' && printf '\0\3\7\11\2%.0s' {1..7}; } >"$folder/$part-labels-idx1-ubyte"
  done
  set -- "$program" --device cpu --data "$folder" --batch-size 3 --lr 1e-4 --save-every 0

  launch 2 "$@" --epochs 1000 --out "$folder/parts" >"$folder/log" 2>&1 &
  job=$!
  until [[ -e $folder/parts/checkpoint.safetensors ]]; do
    kill -0 "$job" 2>/dev/null || fail "the job ended before its first checkpoint"
    sleep 0.01
  done
  victim=$(pgrep --newest --full -- "^$program .*$folder/parts")
  kill -KILL "$victim"
  wait "$job" || status=$?
  if ((status == 0 || status == 124)) || ! grep -q 'signal 9' "$folder/log"; then fail "status $status after a kill"; fi

  # The checkpoint's note ends with the last step and its loss. An epoch has 12 steps.
  epochs=$(grep -a -m 1 -o '"note":"[^"]*' "$folder/parts/checkpoint.safetensors" | awk '{ print int($(NF - 1) / 12) + 2 }')
  TERM=dumb launch 2 "$@" --epochs "$epochs" --out "$folder/whole" >"$folder/log" 2>&1 || fail "a sound job failed"
  if grep -q $'\e' "$folder/log"; then fail "a bar was drawn on a dumb terminal"; fi
  launch 2 "$program" --device cpu --resume --epochs "$epochs" --out "$folder/parts" >"$folder/log" 2>&1 || fail "no resuming"
  grep -q 'resumed from' "$folder/log" || fail "it started again"
  ends_with 'checkpoint.safetensors is there from an earlier run.*--overwrite.*--resume' "$@" --out "$folder/parts"
  printf 'other pixels' | dd of="$folder/train-images-idx3-ubyte" bs=1 seek=100 conv=notrunc status=none
  ends_with 'was trained on other data' "$program" --device cpu --resume --out "$folder/parts"
  cmp "$folder/whole/model.safetensors" "$folder/parts/model.safetensors"
  cmp "$folder/whole/loss.svg" "$folder/parts/loss.svg"
}

"$@"
