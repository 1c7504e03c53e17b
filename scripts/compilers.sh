# shellcheck shell=bash disable=SC2154,SC2034
# Part of ./dev: tests the CPU kernels as several compilers build them, with the flags that users' builds have.

all_compilers=(gcc12 gcc13 gcc clang)
all_processors=(portable native)

# use_conda_compiler NAME PROGRAM PACKAGE...
use_conda_compiler() {
  local conda prefix=$root/build/compilers/$1 system
  cxx=$prefix/bin/$2
  if [[ ! -x $cxx ]]; then
    conda=$(type -P micromamba mamba conda | head -n 1) || true
    [[ -n $conda ]] || die "$1 would come from conda-forge, which needs micromamba, mamba or conda on the PATH"
    say "installing from conda-forge into $prefix: ${*:3}"
    rm -rf "$prefix"
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${@:3}" >&2
  fi
  # It would use an old C library of its own. The system's is the one that users and kiln's dependencies have.
  system=$(uname -m)-linux-gnu
  cxx_flags="--sysroot=/ -idirafter /usr/include/$system -B/usr/lib/$system"
}

# use_compiler NAME: sets cxx and cxx_flags.
use_compiler() {
  local conda_gcc version=${1#gcc}
  conda_gcc=$(uname -m)-conda-linux-gnu-g++ cxx_flags=''
  case $1 in
    gcc) use_conda_compiler gcc "$conda_gcc" gxx ;;
    gcc*)
      cxx=g++-$version
      has "$cxx" || use_conda_compiler "$1" "$conda_gcc" "gxx=$version"
      ;;
    clang)
      cxx=clang++-$clang
      install_packages "clang-$clang:$cxx" "libomp-$clang-dev" || use_conda_compiler clang clang++ clangxx llvm-openmp
      ;;
  esac
}

# test_compilers [COMPILER...] [PROCESSOR...]
test_compilers() {
  local word compilers=() processors=() compiler processor cxx cxx_flags generator=Ninja failed=()
  for word; do
    case $word in
      gcc | gcc[1-9][0-9] | clang) compilers+=("$word") ;;
      portable | native) processors+=("$word") ;;
      *) die "\"$word\" is none of: ${all_compilers[*]} ${all_processors[*]}" ;;
    esac
  done
  install_build_tools libgtest-dev
  has ninja || generator='Unix Makefiles'
  for compiler in "${compilers[@]:-${all_compilers[@]}}"; do
    use_compiler "$compiler"
    for processor in "${processors[@]:-${all_processors[@]}}"; do
      build=$root/build/kernels-$compiler-$processor
      say "testing the $processor build by $("$cxx" --version | sed -n 1p)"
      cmake -S "$root" -B "$build" -G "$generator" --preset kernels "-DKILN_CPU=$processor" \
        "-DCMAKE_CXX_COMPILER=$cxx" "-DCMAKE_CXX_FLAGS=$cxx_flags" >/dev/null && compile &&
        OMP_WAIT_POLICY=passive ctest --test-dir "$build" --output-on-failure --no-tests=error --parallel "$jobs" \
          --exclude-regex '\.cuda$' || failed+=("$compiler-$processor")
    done
  done
  if ((${#failed[@]} > 0)); then die "these builds failed: ${failed[*]}"; fi
  say "all builds passed"
}
