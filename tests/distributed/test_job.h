#pragma once

#include <kiln/distributed.h>

#include <string>

namespace kiln::test {

/// The job of distributed_tests.
const distributed::Job& job();

/// From the words that jobs.sh passes.
inline distributed::JobOptions job_options(const std::string& device, const std::string& transport, double timeout) {
  using distributed::Transport;
  return {device,
          transport == "nccl"  ? Transport::nccl
          : transport == "mpi" ? Transport::mpi
                               : Transport::automatic,
          timeout};
}

}  // namespace kiln::test
