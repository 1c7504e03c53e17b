#pragma once

#include <cstddef>
#include <vector>

#include "schedule.h"

namespace kiln::detail {

/// Memory that tasks read and write.
struct Buffer {
  size_t bytes = 0;                 // 0 where it is not the plan's to place
  bool is_needed_at_start = false;  // it is filled before the first task
  bool is_needed_at_end = false;    // it is read after the last
};

struct MemoryPlan {
  std::vector<size_t> offsets;  // one for each buffer
  size_t bytes = 0;
};

/// Every offset is a multiple of this, as the address of a new tensor on a GPU is.
inline constexpr size_t plan_alignment = 256;

/// Places the buffers in one arena. Two share bytes only if the schedule already puts every use of one before every
/// use of the other, so reuse makes no task wait. The `most_fitted` largest get the lowest offset that is free, which
/// takes time quadratic in their number. The rest lie above those, and share only with others of about their size.
MemoryPlan plan_memory(const std::vector<Buffer>& buffers, const std::vector<Task>& tasks, const Schedule& schedule,
                       size_t most_fitted = 4096);

}  // namespace kiln::detail
