// Mixed precision casts each weight down and each gradient up, in launches that cost more than their work. The same
// goes for each batch norm's count of its batches, and for the parts of each bias's gradient.
#include <algorithm>
#include <ranges>

#include "../formula/tiling.h"
#include "../region/region.h"
#include "formulas.h"

namespace kiln::detail {
namespace {

/// A larger one hides its launch, and moving it would keep much memory alive for longer.
constexpr int64_t most_elements = int64_t{1} << 22;

/// Whether the formula only casts, adds up, or changes single integers. Such formulas have few kinds among them, so
/// that a batch is quick to compile.
bool is_chore(const Formula& formula) {
  const auto is_plain = [&](const Formula::Node& node) {
    return node.kind != Formula::Node::Kind::dropout &&
           (node.op == nullptr || (formula.count() == 1 && node.dtype == DType::i64));
  };
  const auto loads = std::ranges::count(formula.nodes, Formula::Node::Kind::load, &Formula::Node::kind);
  return formula.count() <= most_elements && loads > 0 && loads < std::ssize(formula.nodes) &&
         std::ranges::all_of(formula.nodes, is_plain) && !needs_splitting(formula);
}

/// Whether the formula reads only the parts of regions' totals. A region leaves two of those for each layer.
bool finishes_totals(const Rewriter& rewriter, int step, const Formula& formula) {
  const auto is_of_total = [&](const Formula::Node& node) {
    const Call* const writer = rewriter.call(rewriter.last_writer(step, node.array.tensor));
    const Region* const region = writer != nullptr ? region_of(*writer) : nullptr;
    return region != nullptr && std::ranges::any_of(region->totals, [&](const Region::Total& total) {
             return shares_storage(writer->input(total.input), node.array.tensor);
           });
  };
  auto loads =
      formula.nodes | std::views::filter([](const auto& node) { return node.kind == Formula::Node::Kind::load; });
  return !loads.empty() && std::ranges::all_of(loads, is_of_total) && !needs_splitting(formula);
}

/// A chore, and the steps strictly between which it may run.
struct Chore {
  int step, after, before;
  FormulaList formulas;
};

std::vector<Chore> find_chores(const Rewriter& rewriter, Formulas& formulas) {
  std::vector<Chore> chores;
  for (int step = 0; step < rewriter.size(); ++step) {
    Chore chore{step, -1, rewriter.size(), formulas.at(rewriter, step)};
    const auto is_small = [&](const Formula& each) { return is_chore(each) || finishes_totals(rewriter, step, each); };
    if (chore.formulas.empty() || !std::ranges::all_of(chore.formulas, is_small)) continue;
    for_each_use(*rewriter.call(step), [&](const Tensor& tensor, bool is_written) {
      const int first_user = rewriter.next_user(-1, tensor);
      chore.after =
          std::max(chore.after, is_written && first_user < step ? step - 1 : rewriter.last_writer(step, tensor));
      chore.before =
          std::min(chore.before, is_written ? rewriter.next_user(step, tensor) : rewriter.next_writer(step, tensor));
    });
    chores.push_back(std::move(chore));
  }
  return chores;
}

/// Fuses chores that could all meet, in as few launches for each device and range as hold them.
void fuse_batches(Rewriter& rewriter, Formulas& formulas, std::vector<Chore> chores) {
  std::ranges::sort(chores, {}, &Chore::step);
  while (!chores.empty()) {
    const int first = chores.front().step;
    const Device device = chores.front().formulas.front().device;
    std::vector<Chore> rest;
    std::vector<int> batch;
    FormulaList members;
    size_t words = 0;
    for (Chore& chore : chores) {
      size_t own = 0;
      for (const Formula& formula : chore.formulas) own += count_words(formula);
      if (words + own > FusedKernel::most_words || chore.formulas.front().device != device ||
          !rewriter.share_ranges(chore.step, first)) {
        rest.push_back(std::move(chore));
        continue;
      }
      words += own;
      batch.push_back(chore.step);
      members.insert(members.end(), chore.formulas.begin(), chore.formulas.end());
    }
    if (batch.size() > 1) formulas.fuse(rewriter, batch, std::move(members));
    chores = std::move(rest);
  }
}

}  // namespace

// Those that depend on no step can all run where the first does. Of the others, the last gathers all that can wait for
// it; then the last of those that are left does, and so on.
void batch_formulas(Rewriter& rewriter, Formulas& formulas) {
  std::vector<Chore> early = find_chores(rewriter, formulas);
  std::erase_if(early, [](const Chore& chore) { return chore.after >= 0; });
  fuse_batches(rewriter, formulas, std::move(early));

  std::vector<Chore> late = find_chores(rewriter, formulas);
  std::erase_if(late, [](const Chore& chore) { return chore.after < 0; });
  std::set<int> left;
  for (const Chore& chore : late) left.insert(chore.step);
  std::ranges::sort(late, {}, &Chore::before);
  while (!left.empty()) {
    const int last = *left.rbegin();
    std::vector<Chore> batch;
    for (; !late.empty() && late.back().before > last; late.pop_back()) {
      left.erase(late.back().step);
      batch.push_back(std::move(late.back()));
    }
    fuse_batches(rewriter, formulas, std::move(batch));
  }
}

}  // namespace kiln::detail
