#pragma once

#include <string>

#include "kiln/tensor.h"

namespace kiln {

/// The matrix of each element of the vector `x` times each of `vec2`.
Tensor outer(const Tensor& x, const Tensor& vec2);

/// Sums of products in Einstein's notation, as "bij,bjk->bik" for a batch of matrix products. A letter names a
/// dimension, and "..." any others. Letters that the result lacks are summed; without "->" it has those that appear
/// once, in alphabetical order. The operands are multiplied from left to right, by `matmul`.
Tensor einsum(const std::string& equation, const TensorList& operands);

/// Options of `normalize`.
struct NormalizeOptions {
  double p = 2;
  Dims dim = 1;
  double eps = 1e-12;  ///< The least divisor.
};

/// `input` divided by its norm over a dimension.
Tensor normalize(const Tensor& input, const NormalizeOptions& options = {});

/// Options of `cosine_similarity`.
struct CosineSimilarityOptions {
  int64_t dim = 1;
  double eps = 1e-8;  ///< The least length of either vector.
};

/// The cosine of the angle between vectors that lie along a dimension, once both tensors are broadcast.
Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, const CosineSimilarityOptions& options = {});

/// When Euclidean distances come from a matrix product, which is fast but loses digits between close points. The
/// first means with over 25 points on a side. Otherwise every difference is stored.
enum class CdistMode : uint8_t {
  use_mm_for_euclid_dist_if_necessary,
  use_mm_for_euclid_dist,
  donot_use_mm_for_euclid_dist
};

/// Options of `cdist`.
struct CdistOptions {
  double p = 2;  ///< The order of the norm. With 0, the coordinates that differ are counted.
  CdistMode compute_mode = CdistMode::use_mm_for_euclid_dist_if_necessary;
};

/// The distances [..., P, R] from each of the points x1 [..., P, M] to each of x2 [..., R, M].
Tensor cdist(const Tensor& x1, const Tensor& x2, const CdistOptions& options = {});

}  // namespace kiln
