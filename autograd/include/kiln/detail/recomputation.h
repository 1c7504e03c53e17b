#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/detail/tape_entry.h"
#include "kiln/kernel/philox.h"

namespace kiln::detail {

/// One call of `nn::checkpoint`. The function's tape entries are ordinary ones, but give up the tensors that they keep.
/// When a backward pass reaches the first of them, the function runs again, and each takes what its twin has kept.
class Recomputation {
 public:
  using Function = std::function<TensorList(const TensorList&)>;

  static TensorList run(Function function, const TensorList& inputs);
  void restore();

 private:
  /// Memory that the second run may read, and so must find unchanged.
  struct Watched {
    std::weak_ptr<Storage> storage;
    uint64_t version;
    Shape shape;
  };

  void watch(const Tensor& tensor);
  void require_unchanged() const;

  Function function_;
  TensorList inputs_;
  std::optional<DType> autocast_;
  std::vector<Draw> draws_;
  std::vector<Watched> watched_;
  std::vector<std::weak_ptr<TapeEntry>> entries_;
};

}  // namespace kiln::detail
