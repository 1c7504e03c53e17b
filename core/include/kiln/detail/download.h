#pragma once

#include <memory>

#include "kiln/detail/gpu_timing.h"
#include "kiln/tensor.h"

namespace kiln::detail {

struct Block;

/// A tensor's present values, on their way to the host. From a GPU, the copy is queued on the current stream and goes
/// to pinned memory, so nothing waits, and later work may overwrite the tensor. Another thread may take it over.
class Download {
 public:
  explicit Download(const Tensor& tensor);
  ~Download();
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;

  bool has_arrived() const;
  /// A contiguous tensor on the CPU. Ask for it only once it has arrived.
  Tensor values() const;

 private:
  struct PinnedFree {
    void operator()(Block* block) const;
  };

  Tensor values_;
  std::unique_ptr<Block, PinnedFree> pinned_;
  std::unique_ptr<Timestamp> copied_;
};

}  // namespace kiln::detail
