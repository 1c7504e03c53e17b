#pragma once

#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {

struct NonzeroAttrs {
  Shape shape;
  int64_t found;  ///< How many elements are not 0.
};

/// The op's inputs are the mask, in row-major order and cut into chunks, and how many elements are true up to the end
/// of each chunk. That gives the rows of the output that take the places of a chunk's elements.
class NonzeroPlaces {
 public:
  static constexpr int chunk = 32;
  const bool* mask;
  int64_t chunks;

  explicit NonzeroPlaces(const Call& call)
      : mask(call.in<bool>(0)),
        chunks(call.input(1).numel()),
        so_far_(call.in<int64_t>(1)),
        out_(call.out<int64_t>()),
        rows_(call.output().size(0)),
        rank_(call.output().size(1)) {
    for (int dim = 0; dim < rank_; ++dim) sizes_[dim] = call.attrs<NonzeroAttrs>().shape[dim];
  }

  /// Writes the place of the true element `i`. From it to the end of its chunk, `remaining` are true.
  KILN_HOST_DEVICE void write(int64_t i, int remaining) const {
    const int64_t row = so_far_[i / chunk] - remaining;
    if (row < 0 || row >= rows_) return;
    int64_t* const place = out_ + row * rank_;
    for (int64_t dim = rank_ - 1; dim > 0; i /= sizes_[dim--]) place[dim] = i % sizes_[dim];
    place[0] = i;
  }

 private:
  const int64_t* so_far_;
  int64_t* out_;
  int64_t rows_, rank_, sizes_[max_rank] = {};
};

}  // namespace kiln::detail
