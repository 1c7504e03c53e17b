#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "program.h"

namespace kiln::detail {

/// The memory of a weight's 16-bit copy, and which version of which weight it holds.
class KeptCopy {
 public:
  explicit KeptCopy(const WeightCopy& like);

  const std::shared_ptr<Storage>& storage() const { return impl_of(copy_).storage; }
  /// Casts the weight, unless nothing can have written it since `mark_fresh`.
  void refresh(const Input& weight) const;
  /// After a replay, whose update wrote both or neither.
  void mark_fresh(const Input& weight);

 private:
  Tensor weight_, copy_;
  std::weak_ptr<Storage> source_;
  uint64_t version_ = 0;
};

/// The copies that the plans of one compiled step share. Each lives as long as a plan holds it.
class KeptCopies {
 public:
  /// Gives a copy its memory.
  std::shared_ptr<KeptCopy> provide(const WeightCopy& wanted);

 private:
  std::map<std::tuple<const std::byte*, size_t, DType>, std::weak_ptr<KeptCopy>> by_weight_;
};

}  // namespace kiln::detail
