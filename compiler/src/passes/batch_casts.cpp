// Mixed precision casts each weight down and each gradient up, in launches that cost more than their work. The same
// goes for each batch norm's count of its batches.
#include <algorithm>

#include "formulas.h"

namespace kiln::detail {
namespace {

/// A larger cast hides its launch, and moving it would keep much memory alive for longer.
constexpr int64_t most_elements = int64_t{1} << 22;

bool is_small_cast(const Rewriter& rewriter, const Formulas& formulas, int step) {
  const Call* const call = rewriter.call(step, "copy");
  return call != nullptr && formulas.at(step) != nullptr && call->output().numel() <= most_elements &&
         call->input(0).dtype() != call->output().dtype();
}

/// Fuses formulas that could all meet, in as few launches for each device and range as hold them.
void fuse_batches(const Rewriter& rewriter, Formulas& formulas, std::vector<int> steps,
                  size_t most = Fusion::most_formulas) {
  std::ranges::sort(steps);
  while (!steps.empty()) {
    const Device device = formulas.at(steps.front())->device();
    std::vector<int> batch, rest;
    std::vector<Formula> members;
    for (const int step : steps) {
      const bool fits =
          batch.size() < most && formulas.at(step)->device() == device && rewriter.share_ranges(step, steps.front());
      (fits ? batch : rest).push_back(step);
      if (fits) members.push_back(*formulas.at(step));
    }
    if (batch.size() > 1) formulas.fuse(batch, std::move(members));
    steps = std::move(rest);
  }
}

/// Casts that depend on no step can all run where the first does.
void batch_early_casts(const Rewriter& rewriter, Formulas& formulas) {
  std::vector<int> steps;
  for (int step = 0; step < rewriter.size(); ++step) {
    if (!is_small_cast(rewriter, formulas, step)) continue;
    const Call& cast = *rewriter.call(step);
    if (rewriter.last_writer(step, cast.input(0)) < 0 && rewriter.next_user(-1, cast.output()) == step)
      steps.push_back(step);
  }
  fuse_batches(rewriter, formulas, std::move(steps));
}

/// The last cast gathers all that can wait for it; then the last of those that are left does, and so on.
void batch_late_casts(const Rewriter& rewriter, Formulas& formulas) {
  std::set<int> left;
  std::vector<std::pair<int, int>> deadlines;  // the step that a cast must precede, and the cast
  for (int step = 0; step < rewriter.size(); ++step) {
    if (!is_small_cast(rewriter, formulas, step)) continue;
    const Call& cast = *rewriter.call(step);
    left.insert(step);
    deadlines.emplace_back(std::min(rewriter.next_writer(step, cast.input(0)), rewriter.next_user(step, cast.output())),
                           step);
  }
  std::ranges::sort(deadlines);
  while (!left.empty()) {
    const int last = *left.rbegin();
    std::vector<int> steps;
    for (; !deadlines.empty() && deadlines.back().first > last; deadlines.pop_back()) {
      steps.push_back(deadlines.back().second);
      left.erase(steps.back());
    }
    fuse_batches(rewriter, formulas, std::move(steps));
  }
}

/// Whether the step changes one integer in place, by a function of that alone, before any other step has used it.
bool is_counter(const Rewriter& rewriter, const Formula* formula, int step) {
  constexpr size_t most_nodes = 3;  // `+=` is a load, a sum and a copy
  if (formula == nullptr || formula->count != 1 || formula->nodes.size() > most_nodes || formula->stores.size() != 1)
    return false;
  const Tensor& counter = formula->stores.front().array.tensor;
  const auto is_own = [&](const Formula::Node& node) {
    return node.dtype == DType::i64 && (!node.array.tensor.defined() || is_same_view(node.array.tensor, counter));
  };
  return formula->nodes.front().kind == Formula::Node::Kind::load && std::ranges::all_of(formula->nodes, is_own) &&
         rewriter.next_user(-1, counter) == step;
}

}  // namespace

void batch_casts(const Rewriter& rewriter, Formulas& formulas) {
  batch_early_casts(rewriter, formulas);
  batch_late_casts(rewriter, formulas);
}

void batch_counters(const Rewriter& rewriter, Formulas& formulas) {
  std::vector<int> steps;
  for (int step = 0; step < rewriter.size(); ++step) {
    if (is_counter(rewriter, formulas.at(step), step)) steps.push_back(step);
  }
  fuse_batches(rewriter, formulas, std::move(steps), Fusion::most_formulas / 2);  // each has more arguments than a cast
}

}  // namespace kiln::detail
