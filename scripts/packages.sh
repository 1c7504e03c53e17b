# shellcheck shell=bash
# Part of ./dev: installs missing Debian packages.

has() { command -v "$1" >/dev/null; }

# PACKAGE:PROGRAM is satisfied by that program from anywhere on the PATH.
is_installed() {
  if [[ $1 == *:* ]]; then
    has "${1#*:}"
  else
    dpkg-query --show --showformat='${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed
  fi
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif ! has sudo; then
    say "this needs root, and there is no sudo" && return 1
  elif [[ -t 0 ]]; then
    sudo "$@"
  else
    sudo --non-interactive "$@"
  fi
}

# Installs those of its arguments that are missing, and fails if it cannot.
install_packages() {
  local package missing=()
  for package; do
    is_installed "$package" || missing+=("${package%%:*}")
  done
  if ((${#missing[@]} == 0)); then return 0; fi
  if [[ ${KILN_APT:-ON} == OFF ]] || ! has apt-get; then return 1; fi

  say "installing Debian packages: ${missing[*]}"
  # One broken source fails the update, though the others may have all that is needed. Two of these must take turns.
  as_root flock /var/lib/apt \
    sh -c 'apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"' \
    sh "${missing[@]}" >/dev/null || { say "could not install ${missing[*]}" && return 1; }
}

require_cmake() {
  local version
  has cmake || die "CMake 3.25 or later is needed: install it from your system's packages, or with 'pip install cmake'"
  version=$(cmake --version | awk 'NR == 1 { print $3 }')
  printf '%s\n' 3.25 "$version" | sort --version-sort --check=quiet ||
    die "CMake is $version, but 3.25 or later is needed: 'pip install cmake' gives one"
}
