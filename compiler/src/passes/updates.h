#pragma once

#include <algorithm>

#include "kiln/detail/weight_update.h"
#include "kiln/kernel/require.h"
#include "rewriter.h"

namespace kiln::detail {

/// The optimizer's call at `step`, if it is one, and if no weight or gradient of it shares its storage with another.
inline std::optional<WeightUpdate> update_at(const Rewriter& rewriter, int step) {
  if (rewriter.call(step) == nullptr) return {};
  std::optional<WeightUpdate> update = optimizer_hook.update_of(*rewriter.call(step));
  std::unordered_set<const Storage*> seen;
  const auto is_apart = [&](const WeightUpdate::Weight& weight) {
    return seen.insert(&storage_of(weight.value)).second && seen.insert(&storage_of(weight.gradient)).second;
  };
  return update && std::ranges::all_of(update->weights, is_apart) ? update : std::nullopt;
}

/// Puts `update`, which also does the work of `op`, in place of the call that it was taken from.
inline void replace_update(Rewriter& rewriter, int step, const WeightUpdate& update, const Op& op) {
  const bool is_replaced = rewriter.replace({step}, {}, [&] {
    update.call(update);
    return TensorList();
  });
  require(is_replaced, "an update must write all that it wrote before");
  rewriter.credit(step, op);
}

}  // namespace kiln::detail
