#pragma once

#include <algorithm>

#include "kiln/kernel/call.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {

/// CPU tasks that each need a buffer of `bytes` while they run. Each thread gets one, in the call's scratch memory.
struct BufferedTasks {
  int64_t count;
  int64_t work;  ///< Of one, as for `grain_for`.
  size_t bytes;

  /// From one buffer to the next: a cache line more than it needs, so that two threads never write to the same line.
  size_t pitch() const { return (bytes / 64 + 2) * 64; }

  size_t scratch_bytes() const { return std::clamp<int64_t>(count / grain_for(work), 1, num_threads()) * pitch(); }

  /// Calls `body(task, buffer)` for each.
  template <class Body>
  void run(const Call& call, const Body& body) const {
    const auto buffers = static_cast<int64_t>(call.scratch_bytes() / pitch());
    parallel_for(buffers, 1, [&](int64_t first, int64_t last) {
      void* buffer = call.scratch() + first * pitch();
      const int64_t end = count * last / buffers;
      for (int64_t task = count * first / buffers; task < end; ++task) body(task, buffer);
    });
  }
};

}  // namespace kiln::detail
