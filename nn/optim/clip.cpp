#include "kiln/optim/clip.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "kiln/detail/gradient_ops.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/grad_mode.h"
#include "kiln/ops/factory.h"
#include "optim/whole_step.h"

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

std::vector<TensorList> optim::gradients_by_kind(const char* function, const TensorList& parameters) {
  std::vector<TensorList> lists;
  std::unordered_set<const detail::TensorImpl*> seen;
  for (size_t i = 0; i < parameters.size(); ++i) {
    require_in(function, parameters[i].defined(), "parameter ", i, " is undefined");
    const Tensor gradient = parameters[i].grad();
    if (!gradient.defined() || !seen.insert(&detail::impl_of(parameters[i])).second) continue;
    auto list = std::ranges::find_if(lists, [&](const TensorList& others) {
      return others[0].device() == gradient.device() && others[0].dtype() == gradient.dtype();
    });
    if (list == lists.end()) list = lists.emplace(list);
    list->push_back(gradient);
  }
  return lists;
}

Tensor clip_grad_norm_(const TensorList& parameters, double max_norm, double norm_type) {
  require_in("clip_grad_norm_", max_norm >= 0, "max_norm must not be negative but is ", max_norm);
  require_in("clip_grad_norm_", norm_type > 0, "norm_type must be positive but is ", norm_type);
  const detail::PhaseScope phase(Phase::update);
  const NoGrad no_grad;
  std::vector<TensorList> lists = optim::gradients_by_kind("clip_grad_norm_", parameters);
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
    for (TensorList& list : optim::gradients_by_kind("clip_grad_value_", parameters))
      gradients::run(gradients::ClipValue{clip_value}, std::move(list));
  });
}

}  // namespace kiln
