# shellcheck shell=bash disable=SC2154
# Part of ./dev: uses kiln as a dependency in each way that a user can, in a temporary folder, and trains a model.
# Each way builds the library anew, from the last commit.

package_ways=(install fetch subdirectory wheel pip-git)

# Runs a command again on an emulated processor that has no AVX. NumPy's OpenBLAS must be told, or it may use AVX there.
on_baseline() {
  if [[ $(uname -m) == x86_64 ]]; then OPENBLAS_CORETYPE=Nehalem qemu-x86_64 -cpu Nehalem "$@"; fi
}

train_in_cpp() {
  cmake -S kiln/tests/install/user -B build "$@"
  cmake --build build --parallel "$jobs"
  build/fit
  on_baseline build/fit
}

# install_and_train_in_python REQUIREMENT: with no source tree in reach.
install_and_train_in_python() {
  venv/bin/pip install --quiet "$1"
  cp kiln/tests/install/user/fit.py .
  rm -rf kiln
  venv/bin/python -I fit.py
  on_baseline venv/bin/python -I fit.py
}

try_install() {
  cmake -S kiln -B kiln/build -DKILN_CPU=portable -DKILN_TESTS=OFF -DKILN_EXAMPLES=OFF -DKILN_BENCH=OFF
  cmake --build kiln/build --parallel "$jobs"
  if [[ $(uname -m) == x86_64 ]]; then kiln/tests/install/check_baseline.sh kiln/build/lib/libkiln.so; fi
  cmake --install kiln/build --prefix "$PWD/first" >/dev/null
  mv first moved
  rm -rf kiln/build
  train_in_cpp "-DCMAKE_PREFIX_PATH=$PWD/moved"
}

try_fetch() { train_in_cpp "-DGIT_URL=file://$PWD/kiln" "-DGIT_TAG=$(git -C kiln rev-parse HEAD)"; }
try_subdirectory() { train_in_cpp "-DFOLDER=$PWD/kiln"; }

try_wheel() {
  make_venv venv
  install_python_headers venv/bin/python
  venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./kiln
  venv/bin/python kiln/tests/install/check_wheel.py dist/*.whl
  install_and_train_in_python dist/*.whl
}

try_pip_git() {
  make_venv venv
  install_python_headers venv/bin/python
  install_and_train_in_python "git+file://$PWD/kiln"
}

test_packages() {
  local way
  if (($# == 0)); then set -- "${package_ways[@]}"; fi
  for way; do
    [[ $way != *" "* && " ${package_ways[*]} " == *" $way "* ]] ||
      die "there is no way \"$way\"; choose among: ${package_ways[*]}"
  done
  install_build_tools git:git binutils:objdump qemu-user:qemu-x86_64
  git -C "$root" diff --quiet HEAD || say "what is not committed is not tested"
  export CMAKE_BUILD_PARALLEL_LEVEL=$jobs
  packages_folder=$(mktemp -d)
  trap 'rm -rf "$packages_folder"' EXIT
  for way; do
    say "trying $way"
    git clone --quiet "$root" "$packages_folder/$way/kiln"
    cd "$packages_folder/$way" || exit
    "try_${way/-/_}"
  done
  say "all trained: $*"
}
