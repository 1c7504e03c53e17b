# shellcheck shell=bash disable=SC2154,SC2034
# Part of ./dev: runs the targets of tests/fuzz/ under libFuzzer.

# fuzz [SECONDS] [TARGET]
fuzz() {
  local seconds=${1:-60} names name failed=()
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || die "\"$seconds\" is not a number of seconds: ./dev fuzz [SECONDS] [TARGET]"
  local packages=("clang-$clang:clang++-$clang" "libclang-rt-$clang-dev" "libomp-$clang-dev" "llvm-$clang")
  install_packages "${packages[@]}" || has "clang++-$clang" ||
    die "these Debian packages or their like are needed: ${packages[*]%%:*}"
  preset=fuzz build=$root/build/fuzz
  CXX=clang++-$clang configure ON
  compile fuzz
  cd "$build" || exit
  names=$(bin/fuzz)
  if [[ -n ${2:-} ]]; then
    grep -qxF -e "$2" <<<"$names" || die "there is no target \"$2\"; choose one of: $(xargs <<<"$names")"
    names=$2
  fi
  for name in $names; do
    say "fuzzing $name for $seconds s"
    bin/fuzz "$name" "-max_total_time=$seconds" -verbosity=0 -print_final_stats=1 || failed+=("$name")
  done
  if ((${#failed[@]} > 0)); then
    die "there are findings in ${failed[*]/#/$build/fuzz-}; \"$build/bin/fuzz TARGET FILE\" repeats one"
  fi
  say "nothing was found"
}
