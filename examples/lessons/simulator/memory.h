#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "simulator/access.h"
#include "simulator/simulator.h"

namespace simulator {

/// The memory of one launch: what a kernel may touch, and which thread last touched each part of it.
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
    bool finds_races = true;
    bool is_counted = true;
    /// For each `page_bytes` that have been touched, a history for each piece as wide as the narrowest access there.
    std::vector<std::vector<History>> pages = {};
    uint32_t block_start = 0;  ///< Of the last block that used it.
  };

  Memory(const std::vector<Buffer>& buffers, size_t dynamic_shared_bytes, int threads);

  /// The region that holds all of this access, or null.
  Region* find(const Access& access);
  /// Where an access that `find` has no region for went, as in "4 bytes past the end of output 0".
  std::string describe_stray(const Access& access) const;

  /// Notes an access. Gives another thread's that it races with, if there is one.
  std::optional<Touch> touch(Region& region, const Access& access, int thread);

  /// How many blocks had run before the one that made this access.
  size_t turn_of(const Touch& earlier) const;

  void start_block() { block_starts_.push_back(block_synced_ = ++now_); }
  void fence() { fenced_ = ++now_; }
  void sync_block() { block_synced_ = ++now_; }
  void sync_lanes(int first_thread, unsigned mask);

 private:
  static constexpr size_t page_bytes = 1024;

  static std::span<History> histories(Region& region, const Access& access);
  bool is_before(const Touch& earlier, int thread, bool is_shared) const;

  std::vector<Region> regions_;
  std::vector<Region*> recent_;  // all of them, with those in use in front
  uint32_t now_ = 0;
  uint32_t fenced_ = 1;
  std::vector<uint32_t> block_starts_;
  uint32_t block_synced_ = 0;
  std::vector<uint32_t> warp_synced_;  // for each thread
};

}  // namespace simulator
