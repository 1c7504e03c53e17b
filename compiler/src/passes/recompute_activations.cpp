// A backward pass often needs both the input and the result of an activation, such as gelu before a product. Where the
// result is large and lies unused through the step's peak of memory, it is dropped, and made again when it is next
// read.
#include <algorithm>
#include <numeric>

#include "passes.h"

namespace kiln::detail {
namespace {

/// Each repeat costs a pass over memory, so small results are kept, and so are the rest once the peak is this low.
constexpr size_t least_recomputed_bytes = size_t{32} << 20;
constexpr double wanted_share = 0.8;

/// A result that no step uses strictly between two others.
struct Gap {
  int maker, from, to;
  int64_t bytes;
};

/// At each step, the bytes of the results that are alive.
std::vector<int64_t> find_live_bytes(const Rewriter& rewriter) {
  std::vector<int64_t> live(rewriter.size() + 1);
  for (int step = 0; step < rewriter.size(); ++step) {
    if (rewriter.call(step) == nullptr) continue;
    for (const Tensor& output : rewriter.call(step)->outputs()) {
      if (rewriter.last_writer(step, output) >= 0) continue;
      const std::vector<int> readers = rewriter.readers(step, output);
      const int last = readers.empty() ? step : readers.back();
      const auto bytes = static_cast<int64_t>(storage_of(output).bytes());
      live[step] += bytes;
      live[rewriter.is_visible(output) ? rewriter.size() : last + 1] -= bytes;
    }
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

bool is_large_and_cheap(const Call& call) {
  return call.op().record().elementwise && call.inputs().size() == 1 && call.outputs().size() == 1 &&
         !CallAccess::writes_inputs(call) && call.scratch_bytes() == 0 &&
         call.output().nbytes() >= least_recomputed_bytes && covers_storage(call.output()) &&
         !shares_storage(call.output(), call.input(0));
}

/// The gap round `peak` in the uses of a step's result, if its input is still there, and the same, at the gap's end.
std::optional<Gap> find_gap(const Rewriter& rewriter, int step, int peak) {
  const Call* const call = rewriter.call(step);
  if (call == nullptr || !is_large_and_cheap(*call)) return {};
  const Tensor &input = call->input(0), &result = call->output();
  if (rewriter.is_visible(result) || rewriter.next_writer(step, result) < rewriter.size()) return {};
  const std::vector<int> readers = rewriter.readers(step, result);
  const auto late = std::ranges::lower_bound(readers, peak);
  if (late == readers.begin() || late == readers.end() || *late == peak) return {};
  if (!rewriter.is_unchanged(input, step, *late) || !rewriter.is_needed(*late - 1, input)) return {};
  return Gap{step, *std::prev(late), *late, static_cast<int64_t>(result.nbytes())};
}

}  // namespace

void recompute_activations(Rewriter& rewriter) {
  std::vector<int64_t> live = find_live_bytes(rewriter);
  const auto wanted = static_cast<int64_t>(wanted_share * static_cast<double>(std::ranges::max(live)));
  std::set<int> repeated;  // each only once, or many low peaks would each cost a pass
  for (;;) {
    const auto peak = static_cast<int>(std::ranges::max_element(live) - live.begin());
    std::optional<Gap> gap;
    for (int step = 0; step < peak && !gap && live[peak] > wanted; ++step) {
      if (!repeated.contains(step)) gap = find_gap(rewriter, step, peak);
      if (gap && live[gap->to] > live[peak] - gap->bytes / 2) gap.reset();  // the peak would only move there
    }
    if (!gap) return;
    rewriter.repeat(gap->maker, gap->to);
    repeated.insert(gap->maker);
    for (int step = gap->from + 1; step < gap->to; ++step) live[step] -= gap->bytes;
  }
}

}  // namespace kiln::detail
