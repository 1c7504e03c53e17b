#include "kept_copies.h"

namespace kiln::detail {

KeptCopy::KeptCopy(const WeightCopy& like)
    : weight_(like.weight),
      copy_(empty_strided(like.copy.shape(), like.copy.strides(), like.copy.dtype(), like.copy.device())) {}

void KeptCopy::refresh() const {
  if (version_ != storage_of(weight_).version() || storage_of(weight_).is_shared()) copy_.copy_(weight_);
}

std::vector<std::shared_ptr<KeptCopy>> KeptCopies::provide(const std::vector<WeightCopy>& wanted) {
  std::erase_if(by_weight_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::shared_ptr<KeptCopy>> copies;
  for (const WeightCopy& one : wanted) {
    std::weak_ptr<KeptCopy>& known = by_weight_[{&storage_of(one.weight), one.copy.dtype()}];
    known = copies.emplace_back(known.expired() ? std::make_shared<KeptCopy>(one) : known.lock());
    storage_of(one.copy).borrow(copies.back()->storage(), 0);
  }
  return copies;
}

}  // namespace kiln::detail
