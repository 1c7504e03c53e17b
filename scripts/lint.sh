# shellcheck shell=bash disable=SC2154
# Part of ./dev: the formatters and linters. Their versions are fixed, because each release has new opinions.

clang_format='clang-format-14'
clang=22 # its clang-tidy is the first to skip system headers, where older ones spend most of their time
python_linters=(ruff==0.17.8 mypy==2.5.0)
venv=$root/build/linters

cpp_files=('*.h' '*.cpp' '*.cuh' '*.cu')
python_files=('*.py' '*.pyi')

# The project's files that match these git patterns, whether committed or not, each ended by a NUL.
list_files() {
  local file
  git ls-files -z --cached --others --exclude-standard -- "$@" | while IFS= read -r -d '' file; do
    if [[ -f $file ]]; then printf '%s\0' "$file"; fi
  done
}

# Runs a command on the list that it is given, unless that is empty.
on_files() { xargs --null --no-run-if-empty "$@"; }

install_linters() {
  install_packages git:git "$@" || die "these Debian packages or their like are needed: git ${*%%:*}"
  git rev-parse --git-dir >/dev/null || die "the linters take their list of files from git, so they need a clone"
  if [[ -f $venv/versions && $(<"$venv/versions") == "${python_linters[*]}" ]]; then return; fi
  say "installing from PyPI into $venv: ${python_linters[*]}"
  make_venv "$venv"
  "$venv/bin/pip" install --quiet "${python_linters[@]}"
  echo "${python_linters[*]}" >"$venv/versions"
}

format() {
  cd "$root" || exit
  install_linters "$clang_format:$clang_format"
  list_files "${cpp_files[@]}" | on_files "$clang_format" -i
  list_files "${python_files[@]}" | on_files "$venv/bin/ruff" format
}

check_format() { list_files "${cpp_files[@]}" | on_files "$clang_format" --dry-run --Werror; }
check_shell() { list_files dev .ci/run '*.sh' | on_files shellcheck --external-sources; }

# ops/include/kiln/detail/independent_iterations.h says why, and what to write instead. That test has CUDA in a string.
check_restrict() { ! git grep --untracked --line-number __restrict -- '*.h' '*.cpp' ':!tests/ops/cuda_kernel_test.cpp'; }

check_python() {
  list_files "${python_files[@]}" | on_files "$venv/bin/ruff" format --check &&
    list_files "${python_files[@]}" | on_files "$venv/bin/ruff" check &&
    check_types
}

# The package is checked where the build puts it together, since part of it is generated.
check_types() {
  compile kiln_python_scripts &&
    list_files "${python_files[@]}" ':(exclude,glob)**/tests/**' | sed -z "s|^python/kiln/|build/$preset/&|" |
    on_files "$venv/bin/mypy" --python-executable "$python"
}

check_cpp() {
  local patterns=('*.cpp' ':!bench/peer/') commands=$build/compile_commands.json
  grep -q KILN_WITH_CUDA "$commands" || patterns+=(':!*_cuda.cpp')
  grep -q KILN_WITH_CUDNN "$commands" || patterns+=(':!*_cudnn.cpp')
  list_files "${patterns[@]}" | on_files "$python" scripts/tidy.py --clang "$clang" --jobs "$jobs" "$build"
}

lint() {
  local check failed=()
  cd "$root" || exit
  install_linters "$clang_format:$clang_format" shellcheck:shellcheck \
    "clang-tidy-$clang:clang-tidy-$clang" "clang-tools-$clang:clang-scan-deps-$clang" "clang-$clang:clang++-$clang"
  configure ON ON
  for check in format shell restrict python cpp; do
    say "checking $check"
    "check_$check" || failed+=("$check")
  done
  if ((${#failed[@]} > 0)); then die "these checks failed: ${failed[*]}"; fi
  say "all checks passed"
}
