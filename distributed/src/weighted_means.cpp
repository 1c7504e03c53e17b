#include "weighted_means.h"

#include "kiln/detail/grad_hooks.h"
#include "kiln/kiln.h"
#include "sum_over_ranks.h"

namespace kiln::detail {
namespace {

struct Reweigh {
  Tensor factor;
  const bool* is_on;

  Tensor operator()(const Tensor& gradient) const {
    return *is_on ? (gradient * factor).to(gradient.dtype()) : Tensor();
  }
};

Reweigh* find_hook(const GradHooks* hooks) {
  if (hooks == nullptr) return nullptr;
  for (const GradHooks::Hook& hook : hooks->list) {
    if (auto* const found = hook.function->target<Reweigh>()) return found;
  }
  return nullptr;
}

}  // namespace

void set_factors(const std::vector<WeightedMean>& means, double share_of_rows, const bool& is_on) {
  TensorList divisors;
  for (const WeightedMean& mean : means) {
    const Tensor divisor = mean.divisor();
    if (!divisor.defined()) return;  // the tape has been used, and a backward pass will say so
    divisors.push_back(divisor.to(DType::f64).to(divisors.empty() ? divisor.device() : divisors[0].device()));
  }
  if (means.empty()) return;
  const Tensor own = stack(divisors), all = sum_over_ranks({own})[0];
  const Tensor factors = where(all == 0, 0, own / (all * share_of_rows));
  for (size_t i = 0; i < means.size(); ++i) {
    TapeEntry& entry = *means[i].entry;
    const Reweigh hook{factors.select(0, static_cast<int64_t>(i)).to(entry.output_info(0).device), &is_on};
    std::shared_ptr<GradHooks>& hooks = entry.hook_slot(0);
    if (hooks == nullptr) hooks = std::make_shared<GradHooks>();
    if (Reweigh* earlier = find_hook(hooks.get())) {
      *earlier = hook;
    } else {
      hooks->list.push_back({0, std::make_shared<GradHook>(hook)});
    }
  }
}

Tensor factor_of(const Tensor& mean) {
  const Edge edge = Edge::to(mean);
  const Reweigh* const hook = edge.entry == nullptr ? nullptr : find_hook(edge.entry->hooks(edge.output));
  return hook == nullptr ? Tensor() : hook->factor;
}

}  // namespace kiln::detail
