#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "kiln/detail/tensor_access.h"
#include "ranks.h"

namespace kiln::detail {

/// The leaves that losses reach outside all wrapped models. One that has the same values on all ranks when it is first
/// met, such as a learnt temperature, is shared: it is treated as a parameter. Any other, such as the rows of an input,
/// is its rank's own, and must not be trained.
class OutsideLeaves {
 public:
  /// Takes those of one loss, and returns the ones that the ranks have yet to compare. An error if an own one has been
  /// updated since an earlier loss reached it.
  TensorList find_new(const TensorList& leaves);
  /// With all ranks, finds out which of these are shared. `rows` is this rank's number of rows, or 0.
  void compare(Ranks& ranks, const TensorList& new_leaves, int64_t rows);
  /// In the same order on all ranks.
  TensorList shared() const;

 private:
  struct Known {
    std::weak_ptr<TensorImpl> leaf;
    bool is_shared;
    uint64_t version;
  };

  void remember(const Tensor& leaf, bool is_shared);

  std::vector<Known> known_;
  // A step may make a new leaf of its input each time. Comparing them all would have the host wait at every step.
  std::set<std::string> own_kinds_;
};

}  // namespace kiln::detail
