#include "kiln/optim/clip.h"

#include <cmath>
#include <utility>

#include "kiln/detail/observer.h"
#include "kiln/detail/prepared_calls.h"
#include "kiln/grad_mode.h"
#include "kiln/ops/factory.h"
#include "optim/gradient_ops.h"

namespace kiln {
namespace {

namespace gradients = optim::gradients;
using gradients::TotalNorm;

Tensor total_norm(const std::vector<TensorList>& lists, double p) {
  using Kind = TotalNorm::Kind;
  const TotalNorm norm{p == 2 ? Kind::squares : std::isinf(p) ? Kind::largest : Kind::powers, p};
  TensorList norms;
  DType dtype = DType::f32;
  for (const TensorList& list : lists) {
    if (norms.emplace_back(gradients::run(norm, list)[0]).dtype() == DType::f64) dtype = DType::f64;
  }
  if (norms.size() == 1) return norms[0];
  const Device device = norms[0].device();
  for (Tensor& part : norms) part = part.to(device).to(dtype);
  return gradients::run(norm, norms)[0];
}

}  // namespace

Tensor clip_grad_norm_(const TensorList& parameters, double max_norm, double norm_type) {
  require_in("clip_grad_norm_", max_norm >= 0, "max_norm must not be negative but is ", max_norm);
  require_in("clip_grad_norm_", norm_type > 0, "norm_type must be positive but is ", norm_type);
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  std::vector<TensorList> lists = gradients::by_kind("clip_grad_norm_", parameters);
  if (lists.empty()) return zeros({}, {.device = parameters.empty() ? Device::cpu() : parameters[0].device()});
  Tensor norm = total_norm(lists, norm_type);
  for (TensorList& list : lists) list.insert(list.begin(), norm.to(list[0].device()));
  detail::run_all_or_none([&] {
    for (TensorList& list : lists) gradients::run(gradients::ClipNorm{max_norm}, std::move(list));
  });
  return norm;
}

void clip_grad_value_(const TensorList& parameters, double clip_value) {
  require_in("clip_grad_value_", clip_value >= 0, "clip_value must not be negative but is ", clip_value);
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  detail::run_all_or_none([&] {
    for (TensorList& list : gradients::by_kind("clip_grad_value_", parameters))
      gradients::run(gradients::ClipValue{clip_value}, std::move(list));
  });
}

}  // namespace kiln
