# shellcheck shell=bash disable=SC2154
# Part of ./dev: the Python that builds and tests the module, with PyTorch to compare it with.

python_env=$root/build/python-env
python=$python_env/bin/python
conda_packages=(python=3.11 pip numpy pytorch-cpu=2.10 'torchvision=0.25=cpu*')

# make_venv FOLDER [FLAG...]
make_venv() {
  if ! has python3 || ! python3 -c 'import ensurepip' 2>/dev/null; then
    install_packages python3-venv || die "Python 3.10 or later is needed, with its venv module"
  fi
  python3 -m venv --clear "${@:2}" "$1"
}

# install_python_headers PYTHON
install_python_headers() {
  [[ -f $("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
    install_packages python3-dev || die "Python's headers are needed to build the module"
}

# The PyTorch that python3 has, if any. Else conda-forge's, which is a tenth of the size of PyPI's, for that one brings
# CUDA's libraries. Else pip is left to install it.
make_python_env() {
  local conda
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  if [[ -n $conda ]] && ! python3 -c 'import importlib.util as u; exit(not u.find_spec("torch"))' 2>/dev/null; then
    say "installing Python and PyTorch from conda-forge into $python_env"
    rm -rf "$python_env"
    if "$conda" create --quiet --yes --prefix "$python_env" --override-channels --channel conda-forge \
      "${conda_packages[@]}" >&2; then return; fi
    say "that failed, so PyTorch will come from PyPI"
  fi
  make_venv "$python_env" --system-site-packages
}

install_python_env() {
  local file flags=() lists=("$root"/tests/python/requirements*.txt) stamp=$python_env/requirements.txt
  if [[ -x $python ]] && cat "${lists[@]}" | cmp --silent - "$stamp"; then return; fi
  if [[ ! -x $python || ! -f $stamp ]]; then make_python_env; fi
  install_python_headers "$python"
  say "installing from PyPI into $python_env what it lacks of: ${lists[*]#"$root/"}"
  for file in "${lists[@]}"; do flags+=(--requirement "$file"); done
  # Else a package that wants the newest PyTorch would replace the one that is there.
  "$python" -m pip list --format=freeze | sed -n '/^torch==/p' >"$python_env/constraints.txt"
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --no-compile \
    --constraint "$python_env/constraints.txt" "${flags[@]}" >&2
  "$python" -c 'import torch' || die "PyTorch does not load, so the comparisons with it would be skipped"
  cat "${lists[@]}" >"$stamp"
}
