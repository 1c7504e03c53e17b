#include "kept_copies.h"

namespace kiln::detail {

KeptCopy::KeptCopy(const WeightCopy& like)
    : weight_(like.weight),
      copy_(empty_strided(like.copy.shape(), like.copy.strides(), like.copy.dtype(), like.copy.device())) {}

void KeptCopy::refresh(const Input& weight) const {
  const bool is_fresh = names_storage(source_, weight.storage) && version_ == weight.version;
  if (!is_fresh || weight.storage->is_shared()) copy_.copy_(weight_);
}

void KeptCopy::mark_fresh(const Input& weight) {
  source_ = weight.storage;
  version_ = weight.storage->version();
}

std::shared_ptr<KeptCopy> KeptCopies::provide(const WeightCopy& wanted) {
  const Storage& weight = storage_of(wanted.weight);
  const std::tuple key{weight.data(), weight.bytes(), wanted.copy.dtype()};
  std::shared_ptr<KeptCopy> copy = by_weight_[key].lock();
  if (copy == nullptr) {
    std::erase_if(by_weight_, [](const auto& entry) { return entry.second.expired(); });
    by_weight_[key] = copy = std::make_shared<KeptCopy>(wanted);
  }
  storage_of(wanted.copy).borrow(copy->storage(), 0);
  return copy;
}

}  // namespace kiln::detail
