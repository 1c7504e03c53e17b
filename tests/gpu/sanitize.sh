#!/usr/bin/env bash
# sanitize.sh PROGRAM FOLDER [TOOL...]: runs small cases of every CUDA kernel under these tools of compute-sanitizer.
# PROGRAM is gpu_kernels. FOLDER gets the cases, the logs and NVRTC's code.
set -euo pipefail

program=$(readlink -f "$1") folder=$2 tools=("${@:3}")
if ((${#tools[@]} == 0)); then tools=(memcheck racecheck); fi
cores=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}
cores=$((cores > 16 ? 16 : cores))   # each process takes some of the GPU's memory
shares=$(((cores + 3) / 4)) failed=() # sanitized processes slow one another on one GPU

say() { echo "sanitize: [$SECONDS s] $*" >&2; }

# Whether all the jobs in the background succeed.
all_succeed() {
  local job status=0
  for job in "$@"; do wait "$job" || status=1; done
  return $status
}

# sanitize TOOL CASES. Only memcheck watches the libraries' kernels, since kiln gives them their sizes and their memory.
# racecheck is very slow on them, and with --kernel-name it ends in an internal error there.
sanitize() {
  local flags=() job=(run --skip-libraries) no_cache=0
  if [[ $1 == memcheck ]]; then flags=(--padding 256) job=(run) no_cache=1; fi
  KILN_NO_CACHE=$no_cache compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no "${flags[@]}" \
    "$program" "${job[@]}" <"$2" >"$2.$1.log" 2>&1
}

# never_launched TOOL
never_launched() {
  sed -n 's/^launched //p' share.*."$1".log | sort -u | comm -23 kernels - | sed 's/^/never launched: /'
}

for tool in "${tools[@]}"; do
  case $tool in
    memcheck | racecheck | synccheck) ;;
    *) say "\"$tool\" is none of: memcheck racecheck synccheck" && exit 1 ;;
  esac
done
mkdir -p "$folder"
cd "$folder"
rm -f chosen.* share.*
export KILN_CACHE_DIR=$PWD/nvrtc-cache OMP_NUM_THREADS=1 LC_ALL=C

# Most cases launch what an earlier one did. Finding those first is quick, and has NVRTC compile on all cores.
pids=()
for ((i = 0; i < cores; i++)); do
  "$program" choose "$i" "$cores" >"chosen.$i" &
  pids+=($!)
done
all_succeed "${pids[@]}" || { say "a case fails even without a sanitizer" && exit 1; }
for ((i = 0; i < cores; i++)); do cat "chosen.$i" >>"share.$((i % shares))"; done
"$program" list | sort >kernels
say "$(cat chosen.* | wc -l) cases for $(wc -l <kernels) kernels"

pids=()
for tool in "${tools[@]}"; do
  for ((i = 0; i < shares; i++)); do
    sanitize "$tool" "share.$i" &
    pids+=($!)
  done
done
for tool in "${tools[@]}"; do
  if ! all_succeed "${pids[@]:0:shares}"; then
    grep --no-filename --before-context=1 --max-count=30 -E '^(=====|error)' share.*."$tool".log || true
    failed+=("$tool has findings, in $PWD/share.*.$tool.log")
  elif never_launched "$tool" | grep .; then
    failed+=("$tool did not see every kernel: give its op a sample that reaches it, or add a case to tests/gpu/")
  else
    say "$tool found nothing"
  fi
  pids=("${pids[@]:shares}")
done
for failure in "${failed[@]}"; do say "$failure"; done
((${#failed[@]} == 0))
