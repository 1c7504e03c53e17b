#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "kiln/tensor.h"

namespace kiln::io {

/// Options of `batches`.
struct BatchOptions {
  int64_t size = 1;        ///< Rows in a batch.
  bool shuffle = false;    ///< Take the rows in a new random order on each pass.
  bool drop_last = false;  ///< Leave out a last batch that would be smaller.
};

/// How far the passes over some data have come.
struct BatchPlace {
  int64_t epoch = 0;  ///< Passes that ran to their end.
  int64_t row = 0;    ///< Rows that the current pass has handed out; 0 between passes.
  Tensor order = {};  ///< The i64 order of the rows in that pass, if it is shuffled.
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
  };

  BatchesBase(TensorList tensors, const BatchOptions& options);

  Pass start() const;
  void take(const Pass& pass, Tensor* batch) const;
  void advance(Pass& pass) const;
  bool is_over(const Pass& pass) const;

 private:
  int64_t rows_in_batch(const Pass& pass) const;
  void note_if_over(const Pass& pass) const;

  TensorList tensors_;
  BatchOptions options_;
  mutable BatchPlace place_;
  mutable bool resumes_ = false;
};

/// Passes over the rows of `N` tensors, which it keeps alive. Each `begin()` starts a pass. Shuffled batches are
/// gathered on the data's device, with no wait for it; the others are views of the data.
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
      batches_->take(pass_, batch.data());
      return batch;
    }
    Iterator& operator++() {
      batches_->advance(pass_);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(End /*end*/) const { return batches_->is_over(pass_); }

   private:
    friend class Batches;
    explicit Iterator(const Batches& batches) : batches_(&batches), pass_(batches.start()) {}

    const Batches* batches_;
    Pass pass_;
  };

  Batches(const std::array<Tensor, N>& tensors, const BatchOptions& options)
      : BatchesBase(TensorList(tensors.begin(), tensors.end()), options) {}

  /// A new pass, as a range.
  Iterator begin() const { return Iterator(*this); }
  End end() const { return {}; }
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

}  // namespace kiln::io
