#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "kiln/io/batches.h"

namespace kiln::detail {

inline bool pads(const io::BatchOptions& options) { return !options.buckets.empty() || !options.pad_values.empty(); }

/// Stacks the first tensors of all the samples, then the second ones, and so on, with the options' padding. Errors
/// name a sample by `describe`, which takes its place in the list.
TensorList collate(const std::vector<TensorList>& samples, const io::BatchOptions& options,
                   const std::function<std::string(size_t)>& describe);

/// All that decides the batches of one pass over a dataset. A row is a place in the pass.
struct PassSource {
  std::shared_ptr<const io::Dataset> dataset;
  io::BatchOptions options;
  Tensor order;  ///< The sample of each row, contiguous on the CPU; undefined if they go in order.
  uint64_t seed;
  int64_t end;  ///< The row after the last batch.
  RowChoice choice;
};

/// Loads the batches of one pass, with the options' workers, which it starts and ends.
class BatchLoader {
 public:
  explicit BatchLoader(PassSource source);
  ~BatchLoader() { stop(); }
  BatchLoader(const BatchLoader&) = delete;
  BatchLoader& operator=(const BatchLoader&) = delete;

  /// The batch that starts at `row`, or the error of its first bad sample. The workers go on to those after it.
  TensorList take(int64_t row);

 private:
  class Work;

  void stop();

  struct Promised {
    int64_t row;
    std::shared_future<TensorList> batch;
  };

  std::shared_ptr<Work> work_;
  std::vector<std::thread> workers_;
  std::deque<Promised> promised_;
};

}  // namespace kiln::detail
