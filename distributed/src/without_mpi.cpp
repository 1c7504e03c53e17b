// A build without MPI has jobs of one rank, which never get further than `start`.
#include "kiln/kernel/require.h"
#include "mpi_calls.h"

namespace kiln::detail::mpi {
namespace {

[[noreturn]] void fail_without_mpi() {
  fail("a launcher started several ranks, but kiln was built without MPI: install Open MPI and build it again");
}

}  // namespace

Place start() {
  if (launched_ranks() != 0 && launched_ranks() != 1) fail_without_mpi();
  return {};
}

void finish() {}

std::vector<std::optional<Note>> exchange(const Note& /*note*/, double /*seconds*/) { fail_without_mpi(); }

void broadcast(void* /*data*/, size_t /*bytes*/, int /*from*/) { fail_without_mpi(); }

void sum(void* /*data*/, int64_t /*count*/, DType /*dtype*/) { fail_without_mpi(); }

}  // namespace kiln::detail::mpi
