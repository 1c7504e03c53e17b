// Which launches become one, and which values are computed again in place of being stored.
#include <algorithm>

#include "../formula/join.h"
#include "../formula/tiling.h"
#include "formulas.h"

namespace kiln::detail {
namespace {

/// A tensor for each storage that the formulas load, or store.
TensorList storages_of(const FormulaList& formulas, bool are_stored) {
  TensorList tensors;
  const auto add = [&](const Tensor& tensor) {
    if (std::ranges::none_of(tensors, [&](const Tensor& other) { return shares_storage(tensor, other); }))
      tensors.push_back(tensor);
  };
  for (const Formula& formula : formulas) {
    for (const Formula::Node& node : formula.nodes) {
      if (!are_stored && node.kind == Formula::Node::Kind::load) add(node.array.tensor);
    }
    for (const Formula::Store& store : formula.stores) {
      if (are_stored) add(store.array.tensor);
    }
  }
  return tensors;
}
TensorList loaded_by(const FormulaList& formulas) { return storages_of(formulas, false); }
TensorList stored_by(const FormulaList& formulas) { return storages_of(formulas, true); }

template <class Condition>
void drop_stores_if(FormulaList& formulas, const Condition& is_needless) {
  for (Formula& formula : formulas)
    std::erase_if(formula.stores, [&](const Formula::Store& store) { return is_needless(store.array.tensor); });
}

double seconds_at(const Rewriter& rewriter, int step, const FormulaList& formulas) {
  return estimate_seconds(formulas, fusion_of(*rewriter.call(step)) == nullptr);
}

/// Returns where the two then stand.
std::optional<int> try_to_join(Rewriter& rewriter, Formulas& formulas, int first, int second) {
  if (rewriter.call(first) == nullptr || !rewriter.meeting_place({first, second})) return {};
  const FormulaList earlier = formulas.at(rewriter, first);
  const FormulaList later = earlier.empty() ? FormulaList() : formulas.at(rewriter, second);
  if (later.empty() || earlier.front().device != later.front().device) return {};
  std::optional<FormulaList> joined = join(earlier, later);
  if (!joined) return {};
  drop_stores_if(*joined, [&](const Tensor& tensor) {
    return !rewriter.is_needed(rewriter.next_user(first, tensor) < second ? first : second, tensor);
  });
  if (!settle(*joined) || joined->empty()) return {};
  if (estimate_seconds(*joined) >= seconds_at(rewriter, first, earlier) + seconds_at(rewriter, second, later))
    return {};
  return formulas.fuse(rewriter, {first, second}, std::move(*joined));
}

size_t bytes_of(const TensorList& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += storage_of(tensor).bytes();
  return bytes;
}

/// Joins the step with one that it reads from, which `must_be_private` to it or not.
std::optional<int> join_a_writer(Rewriter& rewriter, Formulas& formulas, int step, bool must_be_private) {
  const FormulaList own = formulas.at(rewriter, step);
  for (const Tensor& tensor : loaded_by(own)) {
    const int writer = rewriter.last_writer(step, tensor);
    if (writer < 0) continue;
    if (rewriter.only_reader(writer, tensor) != step) {
      if (must_be_private) continue;
      const bool moves_far_up = step - writer > far_apart && rewriter.meeting_place({writer, step}) == writer;
      if (moves_far_up && bytes_of(stored_by(own)) >= much_memory) continue;
    }
    if (const std::optional<int> place = try_to_join(rewriter, formulas, writer, step)) return place;
  }
  return {};
}

/// Joins the step with the next to read one of its largest arrays, if few calls stand between them.
bool join_a_sibling(Rewriter& rewriter, Formulas& formulas, int step) {
  constexpr int most_between = 3;
  const FormulaList own = formulas.at(rewriter, step);
  if (own.size() != 1) return false;
  int last = step;
  for (int calls = 0; calls <= most_between && last + 1 < rewriter.size();)
    calls += rewriter.call(++last) != nullptr ? 1 : 0;
  return std::ranges::any_of(own.front().nodes, [&](const Formula::Node& node) {
    if (node.kind != Formula::Node::Kind::load || node.array.axes() != own.front().all_axes()) return false;
    const int next = rewriter.next_user(step, node.array.tensor);
    return next <= last && try_to_join(rewriter, formulas, step, next);
  });
}

/// A reader of a stored value, as it would be if it computed that itself.
struct Recomputation {
  int step;
  FormulaList formulas;
  double seconds_saved;
  size_t bytes_kept;  // of tensors that would live far longer
};

std::optional<Recomputation> plan_recomputation(const Rewriter& rewriter, Formulas& formulas, int writer,
                                                const FormulaList& writing, const Tensor& tensor, int reader) {
  if (rewriter.next_writer(writer, tensor) <= reader || !rewriter.share_ranges(writer, reader)) return {};
  const FormulaList reading = formulas.at(rewriter, reader);
  std::optional<FormulaList> changed = reading.empty() ? std::nullopt : recompute(writing, tensor, reading);
  if (!changed || !settle(*changed)) return {};
  size_t kept = 0;
  for (const Tensor& loaded : loaded_by(*changed)) {
    if (!uses_storage(*rewriter.call(writer), loaded)) continue;
    if (!rewriter.is_unchanged(loaded, writer, reader)) return {};
    if (reader - writer > far_apart && !rewriter.is_needed(reader - 1, loaded)) kept += storage_of(loaded).bytes();
  }
  const double saved = seconds_at(rewriter, reader, reading) - estimate_seconds(*changed);
  return Recomputation{reader, std::move(*changed), saved, kept};
}

/// Either all readers compute the value, so that it need not be stored, or those that gain by it on their own.
void recompute_value(Rewriter& rewriter, Formulas& formulas, int writer, const Tensor& tensor) {
  constexpr size_t most_readers = 8;
  const std::vector<int> readers = rewriter.readers(writer, tensor);
  FormulaList writing = formulas.at(rewriter, writer);
  if (writing.empty() || readers.size() > most_readers) return;
  const double before = seconds_at(rewriter, writer, writing);
  drop_stores_if(writing, [&](const Tensor& stored) { return !rewriter.is_needed(writer, stored); });
  std::vector<Recomputation> plans;
  double saved = 0, saved_alone = 0;
  size_t kept = 0;
  for (const int reader : readers) {
    std::optional<Recomputation> plan = plan_recomputation(rewriter, formulas, writer, writing, tensor, reader);
    if (!plan) continue;
    saved += plan->seconds_saved;
    saved_alone += std::max(plan->seconds_saved, 0.0);
    kept += plan->bytes_kept;
    plans.push_back(std::move(*plan));
  }
  FormulaList rest = writing;
  drop_stores_if(rest, [&](const Tensor& stored) { return shares_storage(stored, tensor); });
  const bool drops = plans.size() == readers.size() && !rewriter.is_visible(tensor) &&
                     kept < storage_of(tensor).bytes() + much_memory && settle(rest) &&
                     saved + before - estimate_seconds(rest) > saved_alone;
  for (Recomputation& plan : plans) {
    if (!drops && (plan.seconds_saved <= 0 || plan.bytes_kept >= much_memory)) continue;
    const bool is_done = formulas.fuse(rewriter, {plan.step}, std::move(plan.formulas)).has_value();
    if (is_done && drops && rest.empty()) rewriter.credit(plan.step, writer);
  }
  if (!drops || rewriter.is_needed(writer, tensor)) return;
  if (rest.empty()) return rewriter.remove(writer);
  formulas.fuse(rewriter, {writer}, std::move(rest));
}

}  // namespace

void join_formulas(Rewriter& rewriter, Formulas& formulas) {
  for (const bool must_be_private : {true, false}) {
    for (int step = 0; step < rewriter.size(); ++step) {
      for (std::optional<int> place = step; place;) place = join_a_writer(rewriter, formulas, *place, must_be_private);
    }
  }
  for (int step = 0; step < rewriter.size(); ++step) {
    while (join_a_sibling(rewriter, formulas, step)) {
    }
  }
}

// A later store's value may be computed from an earlier store's, which then has one more reader.
void recompute_values(Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const TensorList stored = stored_by(formulas.at(rewriter, step));
    for (size_t i = stored.size(); i-- > 0;) recompute_value(rewriter, formulas, step, stored[i]);
  }
}

}  // namespace kiln::detail
