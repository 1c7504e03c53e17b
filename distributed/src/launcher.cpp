#include <cstdlib>

#include "mpi_calls.h"

namespace kiln::detail::mpi {

// NOLINTBEGIN(concurrency-mt-unsafe): read while a Job starts, which is before the program's threads do
int launched_ranks() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(variable)) return static_cast<int>(std::strtol(size, nullptr, 10));
  }
  return std::getenv("PMIX_RANK") != nullptr ? -1 : 0;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace kiln::detail::mpi
