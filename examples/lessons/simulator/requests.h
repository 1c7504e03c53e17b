#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "simulator/access.h"
#include "simulator/counts.h"
#include "simulator/launch.h"

namespace simulator {

/// Gathers the accesses of a warp's lanes, which run one after another here, into the requests that a GPU would make:
/// the n-th time that each lane comes to an instruction belongs to that instruction's n-th request.
class WarpRequests {
 public:
  void add(int lane, const Access& access, bool is_shared);
  /// Counts what has been gathered, and starts afresh. Call it when the lanes have met again.
  void count_into(Counts& counts);

  /// Each lane's address, or 0 for a lane that takes no part.
  using Request = std::array<uintptr_t, warp_size>;

 private:
  struct Instruction {
    size_t bytes = 0;
    bool is_store = false;
    bool is_shared = false;
    std::array<size_t, warp_size> visits = {};
    std::vector<Request> requests;
  };

  std::unordered_map<uintptr_t, Instruction> instructions_;
  std::vector<Instruction*> used_;
};

}  // namespace simulator
