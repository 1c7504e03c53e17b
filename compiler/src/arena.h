#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

/// Where one plan's temporaries lie in the arena of one device.
struct Placement {
  Device device;
  size_t bytes = 0;
  std::vector<std::pair<std::shared_ptr<Storage>, size_t>> offsets;
};

/// The memory that the plans of one compiled step take turns in: on each device, as much as the largest needs.
class Arena {
 public:
  /// Gives the temporaries their memory. If the arena must grow for that, those of other plans lose theirs.
  void place(const Placement& placement);
  /// Changes whenever temporaries lose their memory.
  int generation() const { return generation_; }

  /// Orders the current streams after those of the last replay, whose memory the next is about to reuse.
  void take_current_streams();

  /// Lets a storage outside the plan use a temporary's memory, with no copy, until the loan is ended.
  void lend(const std::shared_ptr<Storage>& temporary, const std::shared_ptr<Storage>& borrower);
  bool has_lent(const Storage& storage) const;
  /// Copies each loan that something still holds into memory of its own, before a replay overwrites it.
  void end_loans();

 private:
  struct Region {
    Stream stream;                  // where the last replay went
    std::weak_ptr<Storage> memory;  // its tenants own it
    std::vector<std::weak_ptr<Storage>> tenants;
  };

  Region& region_on(Device device);
  void vacate(Region& region);

  std::vector<Region> regions_;
  std::vector<std::weak_ptr<Storage>> loans_;
  int generation_ = 0;
};

}  // namespace kiln::detail
