#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kiln/io/dataset.h"
#include "kiln/tensor.h"

namespace kiln::detail {

class BatchLoader;

/// From `start` up to, and without, `stop`.
struct RowRange {
  int64_t start, stop;
};

/// Which of a batch's rows to take, given how many it has. A rank takes only its own.
using RowChoice = std::function<RowRange(int64_t)>;

}  // namespace kiln::detail

namespace kiln::io {

/// Options of `batches`.
struct BatchOptions {
  int64_t size = 1;                   ///< Rows in a batch.
  bool shuffle = false;               ///< Take the rows in a new random order on each pass.
  bool drop_last = false;             ///< Leave out a last batch that would be smaller.
  int64_t num_workers = 0;            ///< Threads that load batches ahead. Their number changes no batch.
  int64_t prefetch = 2;               ///< How many batches they keep ready.
  std::optional<Device> device = {};  ///< Where to put the batches, if not where the data is.
  /// Rising lengths. A dataset's tensor that is padded grows along its first dimension to the least of them that holds
  /// the batch's longest, so that a compiled step sees few shapes. With none, it grows to the longest.
  std::vector<int64_t> buckets = {};
  /// For each tensor of a sample, the value to pad it with, or none. With `buckets`, the default is 0 for the first.
  std::vector<std::optional<Scalar>> pad_values = {};
};

/// How far the passes over some data have come.
struct BatchPlace {
  int64_t epoch = 0;                  ///< Passes that ran to their end.
  int64_t row = 0;                    ///< Rows that the current pass has handed out; 0 between passes.
  Tensor order = {};                  ///< The i64 order of the rows in that pass, if it is shuffled.
  std::optional<uint64_t> seed = {};  ///< Of the random choices that a dataset makes in that pass.
};

/// The part of `Batches` that does not depend on the number of tensors.
class BatchesBase {
 public:
  /// The number of batches in a whole pass.
  int64_t size() const;
  /// How many passes ran to their end: `while (batches.epoch() < epochs)` goes on rightly after a checkpoint's load.
  int64_t epoch() const { return place().epoch; }

  /// The place after the last batch that was handed out.
  BatchPlace place() const;
  /// Makes the next pass the rest of the one that had come this far, in its order. The batch size may differ.
  void set_place(const BatchPlace& place);

 protected:
  struct Pass {
    TensorList orders;  // for each tensor, on its device; none where the rows are not shuffled
    int64_t row = 0;    // the first of the current batch
    std::optional<uint64_t> seed;
    detail::RowChoice choice;
    std::shared_ptr<detail::BatchLoader> loader;  // none where the rows are gathered from tensors at once
  };

  BatchesBase(TensorList tensors, const BatchOptions& options);
  BatchesBase(std::shared_ptr<const Dataset> dataset, const BatchOptions& options);

  Pass start(const detail::RowChoice& choice) const;
  TensorList take(const Pass& pass) const;
  void take(const Pass& pass, Tensor* batch, size_t count) const;
  void advance(Pass& pass) const;
  bool is_over(const Pass& pass) const;
  int64_t rows_in_batch(const Pass& pass) const;

 private:
  void start_loader(Pass& pass) const;
  void note_if_over(const Pass& pass) const;

  TensorList tensors_;  // or else the dataset
  std::shared_ptr<const Dataset> dataset_;
  int64_t rows_ = 0;
  BatchOptions options_;
  mutable BatchPlace place_;
  mutable bool resumes_ = false;
};

/// Passes over the rows of `N` tensors, or over a dataset whose samples have `N`. It keeps them alive. Each `begin()`
/// starts a pass. Shuffled batches of tensors are gathered on the data's device, with no wait for it; the others are
/// views of the data.
template <size_t N>
class Batches : public BatchesBase {
 public:
  /// The same rows of each tensor.
  using Batch = std::array<Tensor, N>;

  /// Marks the end of a pass.
  struct End {};

  /// A place in one pass. Valid while its Batches lives.
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch operator*() const {
      Batch batch;
      batches_->take(pass_, batch.data(), N);
      return batch;
    }
    Iterator& operator++() {
      batches_->advance(pass_);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(End /*end*/) const { return batches_->is_over(pass_); }
    /// The rows of the current batch, on all ranks together.
    int64_t rows() const { return batches_->rows_in_batch(pass_); }

   private:
    friend class Batches;
    Iterator(const Batches& batches, const detail::RowChoice& choice)
        : batches_(&batches), pass_(batches.start(choice)) {}

    const Batches* batches_;
    Pass pass_;
  };

  Batches(const std::array<Tensor, N>& tensors, const BatchOptions& options)
      : BatchesBase(TensorList(tensors.begin(), tensors.end()), options) {}
  Batches(std::shared_ptr<const Dataset> dataset, const BatchOptions& options)
      : BatchesBase(std::move(dataset), options) {}

  /// A new pass, as a range. Its workers stop when its iterator ends.
  Iterator begin() const { return {*this, {}}; }
  End end() const { return {}; }
  /// A new pass that loads only some rows of each batch, for `DataParallel::shards`.
  Iterator begin(const detail::RowChoice& choice) const { return {*this, choice}; }
};

/// Batches of tensors that have the same number of rows: `for (const auto& [x, y] : batches(xs, ys, {.size = 64}))`.
inline Batches<2> batches(const Tensor& x, const Tensor& y, const BatchOptions& options) { return {{x, y}, options}; }
/// Likewise for one tensor.
inline Batches<1> batches(const Tensor& x, const BatchOptions& options) { return {{x}, options}; }
/// Likewise for any number: `batches({x, y, weights}, {.size = 64})`.
template <size_t N>
Batches<N> batches(const Tensor (&tensors)[N], const BatchOptions& options) {
  return {std::to_array(tensors), options};
}

/// Batches of a dataset whose samples have `N` tensors, each stacked along a new first dimension:
/// `for (const auto& [x, y] : batches(dataset, {.size = 64, .num_workers = 4}))`, or `batches<3>(dataset, ...)`.
template <size_t N = 2>
Batches<N> batches(std::shared_ptr<const Dataset> dataset, const BatchOptions& options) {
  return {std::move(dataset), options};
}
/// Likewise for a copy of a dataset.
template <size_t N = 2, std::derived_from<Dataset> Data>
Batches<N> batches(Data dataset, const BatchOptions& options) {
  return {std::make_shared<Data>(std::move(dataset)), options};
}

}  // namespace kiln::io
