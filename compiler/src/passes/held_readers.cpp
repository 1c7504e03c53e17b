// Which readers of a kernel's output run on the tile that it holds: see formula/holding.h.
#include <algorithm>
#include <numeric>

#include "../formula/holding.h"
#include "formulas.h"

namespace kiln::detail {
namespace {

/// The columns of the output that must still go to memory.
struct StoredColumns {
  int64_t row, begin = row, end = 0;

  void add_all() { std::tie(begin, end) = std::pair(0, row); }
  void add(const Tensor& view) {
    const int64_t first = impl_of(view).offset % row;
    int64_t last = first;
    for (int dim = 0; dim < view.rank(); ++dim) last += (view.size(dim) - 1) * (view.stride(dim) % row);
    if (last >= row || size_of(view.dtype()) != 2) return add_all();
    begin = std::min(begin, first);
    end = std::max(end, last + 1);
  }
};

bool touches_result(const Call& user, const Call& writer) {
  return any_use(writer,
                 [&](const Tensor& tensor, bool is_written) { return is_written && uses_storage(user, tensor); });
}

/// Whether the reader can run in one launch with the kernel, which is the first of the steps, and with the others.
bool can_join(const Rewriter& rewriter, std::vector<int> steps, int reader) {
  const Call& own = *rewriter.call(reader);
  const auto clashes = [&](int step) {
    return touches_result(own, *rewriter.call(step)) || touches_result(*rewriter.call(step), own);
  };
  if (reader - steps.front() > far_apart || std::any_of(steps.begin() + 1, steps.end(), clashes)) return false;
  steps.push_back(reader);
  return rewriter.meeting_place(steps).has_value();
}

void take_held_readers(Rewriter& rewriter, Formulas& formulas, int step, const EpilogueHost& offer, Host host) {
  const Tensor output = host.call.output();
  std::vector<int> steps{step};
  FormulaList held;
  HeldWork work;
  StoredColumns stored{output.size(-1)};
  if (rewriter.is_visible(output)) stored.add_all();
  for (const int reader : rewriter.readers(step, output)) {
    const FormulaList reading = formulas.at(rewriter, reader), own = as_held(reading, host);
    FormulaList all = held;
    all.insert(all.end(), own.begin(), own.end());
    if (FormulaList tried = all; !own.empty() && can_join(rewriter, steps, reader) && settle(tried)) {
      steps.push_back(reader);
      held = std::move(all);
      work.microseconds += estimate_seconds(reading) * 1e6;
      for (const Formula& formula : own)
        work.bytes += static_cast<double>(formula.count() * host.count_gates(formula) * size_of(output.dtype()));
    } else if (const Call* const call = rewriter.call(reader)) {
      for_each_use(*call, [&](const Tensor& used, bool /*is_written*/) {
        if (shares_storage(used, output)) stored.add(used);
      });
    } else {
      stored.add_all();
    }
  }
  if (held.empty()) return;
  for (const Formula& formula : held)
    work.columns = std::lcm(work.columns, find_segments(formula, host).value().stride);
  if (stored.begin < stored.end) held.push_back(storing_columns(host, stored.begin, stored.end, work.columns));
  std::optional<EpiloguePlan> plan = offer.plan_holding(host.call, work);
  if (!plan) return;
  host.plan = std::move(*plan);
  rewriter.replace(steps, [&] {
    FormulaList totals;
    for (Formula& formula : held)
      std::ranges::move(split_totals(formula, host.plan.held_tiles), std::back_inserter(totals));
    formulas.call(std::move(held), std::make_shared<Host>(std::move(host)));
    if (!totals.empty()) formulas.call(std::move(totals));
  });
}

}  // namespace

void take_held_readers(Rewriter& rewriter, Formulas& formulas) {
  for (int step = rewriter.size() - 1; step >= 0; --step) {
    const std::optional<Candidate> candidate = candidate_at(rewriter, formulas, step);
    if (candidate && candidate->offer->plan_holding && candidate->host.savings.launches == 0)
      take_held_readers(rewriter, formulas, step, *candidate->offer, candidate->host);
  }
}

}  // namespace kiln::detail
