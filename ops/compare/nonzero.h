#pragma once

#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {

struct NonzeroAttrs {
  Shape shape;
  int64_t found;  ///< How many elements are not 0.
};

/// The op's input counts the elements that are not 0 so far, in row-major order. Where that count rises, it gives the
/// row of the output that takes the element's place.
class NonzeroPlaces {
 public:
  int64_t count;

  explicit NonzeroPlaces(const Call& call)
      : count(call.input(0).numel()),
        so_far_(call.in<int64_t>(0)),
        out_(call.out<int64_t>()),
        rows_(call.output().size(0)),
        rank_(call.output().size(1)) {
    for (int dim = 0; dim < rank_; ++dim) sizes_[dim] = call.attrs<NonzeroAttrs>().shape[dim];
  }

  KILN_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i == 0 ? 0 : so_far_[i - 1];
    if (so_far_[i] == row || row < 0 || row >= rows_) return;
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
