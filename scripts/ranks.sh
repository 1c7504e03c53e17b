# shellcheck shell=bash disable=SC2034
# Part of ./dev: starts an example as several ranks.

launcher=()    # the words that go before the program
other_flags=() # what take_ranks leaves

install_mpi() {
  install_packages openmpi-bin:mpirun libopenmpi-dev:mpicxx || die "several ranks need MPI: install Open MPI or MPICH"
}

# take_ranks [args]: takes --ranks N out of the arguments, and sets the launcher.
take_ranks() {
  local ranks=1
  while (($# > 0)); do
    case $1 in
      --ranks) ranks=${2:-} && shift ;;
      --ranks=*) ranks=${1#*=} ;;
      *) other_flags+=("$1") ;;
    esac
    shift || true
  done
  [[ $ranks =~ ^[1-9][0-9]{0,2}$ ]] || die "--ranks must be from 1 to 999, but is \"$ranks\""
  if [[ $ranks == 1 || " ${other_flags[*]} " =~ \ (-h|--help)\  ]]; then return; fi
  install_mpi
  # mpirun gives each rank a terminal, even when its own output goes to a file.
  [[ -t 1 ]] || export TERM=dumb
  launcher=(mpirun -n "$ranks")
  # Left to itself, Open MPI gives each of two ranks one core, and refuses more ranks than cores, and root.
  if [[ $(mpirun --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
    launcher+=(--bind-to none --oversubscribe --allow-run-as-root)
  fi
}
