#pragma once

#include <cstdint>

/// Group normalisation of x [N, C, ...] is three ops:
///
///   op                 inputs                         outputs
///   group_statistics   x                              mean, rstd
///   group_norm         x, weight, bias, mean, rstd    y
///   group_norm_grad    x, weight, dy, mean, rstd      dx, dweight, dbias
///
/// mean and rstd = 1 / sqrt(variance + eps) are [N, groups]. They, dweight and dbias have the compute dtype. The weight
/// and the bias are optional. y and dx are channels-last if x is, and else contiguous. dx includes what reaches x
/// through the statistics.
namespace kiln::detail {

/// Of all three.
struct GroupNormAttrs {
  int64_t groups;
  double eps;
  bool has_own_statistics = true;  ///< For group_norm's backward rule: whether they were found from x, or are fixed.
};

}  // namespace kiln::detail
