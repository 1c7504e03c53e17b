// Lengths, angles and distances of vectors, made of other ops.
#include <algorithm>

#include "elementwise/widened.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

/// PyTorch's bound, so that both round alike.
constexpr int64_t most_points_to_subtract = 25;

Tensor unit_vectors(const Tensor& x, const NormalizeOptions& options) {
  const Tensor wide = widened(x);
  return wide / clamp(norm(wide, options.dim, {options.p, true}), options.eps);
}

/// |a - b|^2 is the product of (-2a, |a|^2, 1) and (b, 1, |b|^2). Its terms cancel, which TF32 has too few digits for.
Tensor distances_by_product(const Tensor& x1, const Tensor& x2) {
  const Autocast off(std::nullopt);
  const DType dtype = (x1.device().is_cuda() && allow_tf32()) || detail::is_exporting() ? DType::f64 : x1.dtype();
  const Tensor a = x1.to(dtype), b = x2.to(dtype);
  const Tensor a_squares = sum(a * a, -1, {.keepdim = true}), b_squares = sum(b * b, -1, {.keepdim = true});
  const Tensor left = cat({a * -2, a_squares, ones_like(a_squares)}, -1);
  const Tensor right = cat({b, ones_like(b_squares), b_squares}, -1);
  return sqrt(relu(matmul(left, right.transpose(-1, -2)).to(x1.dtype())));  // relu gives equal points no gradient
}

}  // namespace

Tensor outer(const Tensor& x, const Tensor& vec2) {
  require_in("outer", x.rank() == 1 && vec2.rank() == 1, "needs two vectors but got ", x.shape(), " and ",
             vec2.shape());
  return x.unsqueeze(1) * vec2;
}

Tensor normalize(const Tensor& input, const NormalizeOptions& options) {
  require_in("normalize", is_floating(input.dtype()), "needs a floating dtype but got ", input.dtype());
  for (const int64_t dim : options.dim) wrap_dim("normalize", dim, input.rank());
  const Tensor x = autocast_up(input);
  return unit_vectors(x, options).to(x.dtype());
}

Tensor cosine_similarity(const Tensor& x1, const Tensor& x2, const CosineSimilarityOptions& options) {
  const Tensor a = autocast_up(x1), b = autocast_up(x2);
  const DType dtype = promote_types(a.dtype(), b.dtype());
  require_in("cosine_similarity", is_floating(dtype), "needs a floating dtype but got ", dtype);
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  const int dim = wrap_dim("cosine_similarity", options.dim, shape.rank());
  // Only the dimension of the vectors has to be broadcast before their lengths are found.
  Shape along = Shape::filled(shape.rank(), 1);
  if (!shape.empty()) along[dim] = shape[dim];
  const auto directions = [&](const Tensor& x) {
    const Tensor vectors = x.to(compute_dtype(dtype)).expand(broadcast_shapes(x.shape(), along));
    return unit_vectors(vectors, {.dim = dim, .eps = options.eps});
  };
  return sum(directions(a) * directions(b), dim).to(dtype);
}

Tensor cdist(const Tensor& x1, const Tensor& x2, const CdistOptions& options) {
  require_in("cdist", x1.rank() >= 2 && x2.rank() >= 2 && x1.size(-1) == x2.size(-1),
             "needs points [..., P, M] and [..., R, M] but got ", x1.shape(), " and ", x2.shape());
  require_in("cdist", options.p >= 0, "p must be 0 or more but is ", options.p);
  const Tensor first = autocast_up(x1), second = autocast_up(x2);
  const DType dtype = first.dtype();
  require_in("cdist", is_floating(dtype) && second.dtype() == dtype, "needs one floating dtype but got ", x1.dtype(),
             " and ", x2.dtype());
  const Tensor a = widened(first), b = widened(second);
  const bool multiplies = options.compute_mode == CdistMode::use_mm_for_euclid_dist_if_necessary
                              ? std::max(a.size(-2), b.size(-2)) > most_points_to_subtract
                              : options.compute_mode == CdistMode::use_mm_for_euclid_dist;
  if (options.p == 2 && (multiplies || detail::is_exporting())) return distances_by_product(a, b).to(dtype);
  const Tensor differences = a.unsqueeze(-2) - b.unsqueeze(-3);
  if (options.p == 0 || a.size(-1) == 0) return sum(abs(sign(differences)), -1).to(dtype);
  return norm(differences, -1, {.p = options.p}).to(dtype);
}

}  // namespace kiln
