#pragma once

#include <optional>
#include <string>
#include <vector>

#include "simulator/access.h"
#include "simulator/simulator.h"

namespace simulator {

/// The memory of one launch: what a kernel may touch, and which thread last touched each part of shared memory.
class Memory {
 public:
  /// Who made an access, and when, by a clock that every barrier moves on.
  struct Touch {
    uint32_t time = 0;
    int16_t thread = 0;
    Action action = Action::load;
  };

  /// Two reads are enough: if any thread's read is not ordered before a write, one of these mostly is not.
  struct History {
    Touch write, first_read, other_read;
  };

  struct Region {
    std::string name;
    uintptr_t start;
    size_t bytes;
    bool is_shared;
    size_t grain = 4;  ///< The narrowest access yet. `history` is kept at each multiple of it.
    std::vector<History> history = {};
    uint32_t block_start = 0;  ///< Of the last block that used it.
  };

  Memory(const std::vector<Buffer>& buffers, size_t dynamic_shared_bytes, int threads);

  /// The region that holds all of this access, or null.
  Region* find(const Access& access);
  /// Where an access that `find` has no region for went, as in "4 bytes past the end of output 0".
  std::string describe_stray(const Access& access) const;

  /// Notes an access to shared memory. Gives another thread's that it races with, if there is one.
  std::optional<Touch> touch(Region& region, const Access& access, int thread);

  void start_block() { block_start_ = block_synced_ = ++now_; }
  void sync_block() { block_synced_ = ++now_; }
  void sync_lanes(int first_thread, unsigned mask);

  void* dynamic_shared() { return dynamic_shared_.data(); }

 private:
  struct alignas(128) Row {
    std::byte bytes[128];
  };

  bool is_before(const Touch& earlier, int thread) const;

  std::vector<Row> dynamic_shared_;
  std::vector<Region> regions_;
  std::vector<Region*> recent_;  // all of them, with those in use in front
  uint32_t now_ = 0;
  uint32_t block_start_ = 0;
  uint32_t block_synced_ = 0;
  std::vector<uint32_t> warp_synced_;  // for each thread
};

}  // namespace simulator
