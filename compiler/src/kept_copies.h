#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "program.h"

namespace kiln::detail {

/// The memory of a weight's 16-bit copy, and which version of the weight it holds.
class KeptCopy {
 public:
  explicit KeptCopy(const WeightCopy& like);

  const std::shared_ptr<Storage>& storage() const { return impl_of(copy_).storage; }
  /// Casts the weight, unless nothing can have written it since `mark_fresh`.
  void refresh() const;
  /// After a replay, whose update wrote both or neither.
  void mark_fresh() { version_ = storage_of(weight_).version(); }

 private:
  Tensor weight_, copy_;
  std::optional<uint64_t> version_;
};

/// The copies that the plans of one compiled step share. Each lives as long as a plan holds it.
class KeptCopies {
 public:
  /// Gives a program's copies their memory.
  std::vector<std::shared_ptr<KeptCopy>> provide(const std::vector<WeightCopy>& wanted);

 private:
  std::map<std::pair<const Storage*, DType>, std::weak_ptr<KeptCopy>> by_weight_;
};

}  // namespace kiln::detail
