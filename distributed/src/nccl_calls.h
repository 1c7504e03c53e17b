#pragma once

#include <string>

#include "kiln/device.h"
#include "ranks.h"

/// The job's NCCL communicator, which runs the kernel "nccl" of `sum_over_ranks`.
namespace kiln::detail::nccl {

/// What tells a GPU from all others, on any machine. Empty for the CPU, and in a build without NCCL.
std::string identity_of(Device device);

/// Makes the communicator, with all ranks, and starts to watch it.
void start(Ranks& ranks, Device device);
/// Waits for the queued sums, and stops watching.
void finish();

}  // namespace kiln::detail::nccl
