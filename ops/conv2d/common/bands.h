#pragma once

#include "conv2d/common/tiles.h"

namespace kiln::detail::conv {

/// Rows of one image that a kernel works on at a time.
struct Band {
  int64_t first_row, rows;     // of y
  int64_t own_begin, own_end;  // the rows of dx that this band writes, and no other
};

/// Cuts an image into bands of nearly equal height. For the input gradient a band also takes the rows of dy above it
/// that reach into its rows of dx, so that no sum is shared between two bands.
class Bands {
 public:
  Bands(const ConvGeometry& g, ConvPass pass, int64_t wanted_rows)
      : g_(g),
        overlap_(pass == ConvPass::input_grad ? (g.filter_height - 1) * g.dilation_height / g.stride_height : 0) {
    const int64_t least_rows = 4 * overlap_ + 1;  // bounds the work that is done twice
    rows_ = even_piece(g.out_height, std::max(wanted_rows, least_rows));
  }

  int64_t count() const { return ceil_div(g_.out_height, rows_); }
  int64_t max_rows() const { return std::min(rows_ + overlap_, g_.out_height); }

  Band operator[](int64_t index) const {
    const int64_t first = std::max<int64_t>(index * rows_ - overlap_, 0);
    const int64_t end = std::min((index + 1) * rows_, g_.out_height);
    return {first, end - first, input_row(index * rows_), end == g_.out_height ? g_.in_height : input_row(end)};
  }

 private:
  int64_t input_row(int64_t row) const {
    return std::clamp<int64_t>(row * g_.stride_height - g_.pad_top, 0, g_.in_height);
  }

  ConvGeometry g_;
  int64_t overlap_;
  int64_t rows_;
};

}  // namespace kiln::detail::conv
