// Finds the regions of a step: see region/region.h. Each grows from a product with a small weight, through all that
// can take its rows one by one, and back through what makes their inputs.
#include <algorithm>

#include "../region/tiles.h"
#include "../schedule.h"
#include "kiln/detail/dispatch.h"
#include "passes.h"

namespace kiln::detail {
namespace {

/// Which calls must precede which.
struct CallOrder {
  explicit CallOrder(const std::vector<Call>& calls) : users(calls.size()) {
    std::unordered_map<const Storage*, int> numbers;
    std::vector<Task> tasks(calls.size());
    for (size_t i = 0; i < calls.size(); ++i) {
      for_each_use(calls[i], [&](const Tensor& tensor, bool is_written) {
        const int number = numbers.try_emplace(&storage_of(tensor), numbers.size()).first->second;
        (is_written ? tasks[i].writes : tasks[i].reads).push_back(number);
      });
      const Kernel& kernel = CallAccess::kernel(calls[i]);
      keeps_order.push_back(!kernel.may_overlap && !kernel.may_fuse);
    }
    needs = find_dependencies(tasks);
    for (int i = 0; i < std::ssize(needs); ++i) {
      for (const int need : needs[i]) users[need].push_back(i);
    }
  }

  Dependencies needs, users;
  std::vector<bool> keeps_order;  // among themselves, since a user's kernel may have effects that no tensor shows
};

/// Where a call will stand.
enum class Side : uint8_t { before, inside, after };

/// The first call inside, and the one after the last.
std::pair<int, int> span_of(const std::vector<Side>& sides) {
  return {std::ranges::find(sides, Side::inside) - sides.begin(),
          std::find(sides.rbegin(), sides.rend(), Side::inside).base() - sides.begin()};
}

/// A region that can be built.
struct Candidate {
  std::vector<Side> sides;
  std::unique_ptr<RegionBuilder> builder;
  std::shared_ptr<Region> region;
  double seconds_saved;
};

class RegionFinder {
 public:
  RegionFinder(const Rewriter& rewriter, const CallOrder& order, int seed, int64_t rows, const RegionLimits& limits)
      : rewriter_(rewriter), order_(order), seed_(seed), rows_(rows), limits_(limits), first_(seed), end_(seed) {
    while (first_ > 0 && rewriter.share_ranges(first_ - 1, seed)) --first_;
    while (end_ < rewriter.size() && rewriter.share_ranges(end_, seed)) ++end_;
  }

  /// A call that the builder refuses is left out, and with it all that depends on it. If the obstacle was taken in
  /// only to make an input, as a weight's cast may be, that is left out in its place.
  std::optional<Candidate> find() {
    while (!refused_.contains(seed_)) {
      std::set<int> starts = {seed_};
      const std::vector<Side> downstream = grow(starts);
      std::vector<Side> sides = downstream;
      while (take_in_sources(sides, starts)) sides = grow(starts);

      auto builder = std::make_unique<RegionBuilder>(rewriter_, rewriter_.call(seed_)->device(), rows_, limits_);
      int step = first_;
      while (step < end_ && (sides[step] != Side::inside || builder->add(step, *row_call(step)))) ++step;
      if (step == end_) {
        auto region = std::make_shared<Region>(builder->finish());
        const double saved = choose_tiles(*region);
        return Candidate{std::move(sides), std::move(builder), std::move(region), saved};
      }
      const int obstacle = builder->obstacle();
      refused_.insert(obstacle >= 0 && downstream[obstacle] != Side::inside ? obstacle : step);
    }
    return {};
  }

 private:
  /// Null if the call cannot be in the region.
  const RowCall* row_call(int step) {
    const auto [entry, is_new] = row_calls_.try_emplace(step);
    const Call* const call = rewriter_.call(step);
    if (is_new && call != nullptr && call->device() == rewriter_.call(seed_)->device())
      entry->second = row_call_at(rewriter_, step, rows_);
    const bool is_allowed =
        entry->second && !refused_.contains(step) && (!entry->second->is_outer || limits_.outer_elements > 0);
    return is_allowed ? &*entry->second : nullptr;
  }

  /// Whether all that the call makes is a total.
  static bool only_adds_up(const RowCall& call) {
    return call.is_outer || (!call.product && call.preparations.empty() &&
                             std::ranges::all_of(call.formulas, [](const RowFormula& each) {
                               return std::ranges::none_of(each.formula.stores, [&](const Formula::Store& store) {
                                 return (store.array.axes() & each.rows) != 0;
                               });
                             }));
  }

  bool is_layer(int step) const {
    const std::optional<Product> product = product_at(rewriter_, step);
    return product && product->left.defined() && product->left.size(0) == rows_ && !is_transposed(product->left);
  }

  /// It ends at the first layer that must wait for it. A later call would run too soon, and hold its result's memory
  /// meanwhile, which for one would undo activation checkpointing.
  std::vector<Side> grow(const std::set<int>& starts) {
    constexpr int most_calls = 320;  // more would take seconds to compile
    std::vector<Side> sides(rewriter_.size(), Side::before);
    bool is_order_after = false;
    for (int step = *starts.begin(), count = 0, last = *starts.rbegin(); step <= last && step < end_; ++step) {
      bool follows = starts.contains(step), waits = count == most_calls;
      for (const int need : order_.needs[step]) {
        follows = follows || sides[need] != Side::before;
        waits = waits || sides[need] == Side::after || (sides[need] == Side::inside && only_adds_up(*row_call(need)));
      }
      if (follows) sides[step] = waits || row_call(step) == nullptr ? Side::after : Side::inside;
      if (order_.keeps_order[step] && sides[step] != Side::inside) {
        is_order_after = is_order_after || follows;
        if (is_order_after) sides[step] = Side::after;
      }
      if (sides[step] == Side::after && step > seed_ && is_layer(step)) break;
      if (sides[step] != Side::inside) continue;
      ++count;
      if (!order_.users[step].empty()) last = std::max(last, order_.users[step].back());
    }
    return sides;
  }

  /// Adds to the starts the calls that make the region's inputs, unless another call that it needs reads those too.
  bool take_in_sources(std::vector<Side> sides, std::set<int>& starts) {
    const size_t before = starts.size();
    std::vector<bool> is_pinned(sides.size());
    for (int step = span_of(sides).second - 1, lowest = step; step >= std::max(first_, lowest); --step) {
      const auto reach_needs = [&] {
        lowest = order_.needs[step].empty() ? lowest : std::min(lowest, order_.needs[step].front());
      };
      if (sides[step] == Side::inside) reach_needs();
      if (sides[step] != Side::before) continue;
      const std::vector<int>& users = order_.users[step];
      is_pinned[step] = std::ranges::any_of(users, [&](int user) { return is_pinned[user]; });
      if (is_pinned[step] || std::ranges::none_of(users, [&](int user) { return sides[user] == Side::inside; }))
        continue;
      is_pinned[step] = row_call(step) == nullptr || only_adds_up(*row_call(step));
      if (is_pinned[step]) continue;
      sides[step] = Side::inside;
      starts.insert(step);
      reach_needs();
    }
    return starts.size() > before;
  }

  const Rewriter& rewriter_;
  const CallOrder& order_;
  int seed_;
  int64_t rows_;
  RegionLimits limits_;
  int first_, end_;  // of the calls that share the seed's profile ranges
  std::map<int, std::optional<RowCall>> row_calls_;
  std::set<int> refused_;
};

/// The better of the regions round a product, with and without weights' gradients.
std::optional<Candidate> region_around(const Rewriter& rewriter, const CallOrder& order, int seed, int64_t rows) {
  const std::optional<RegionLimits> limits = region_limits(rewriter.call(seed)->device(), rows);
  if (!limits) return {};
  if (const std::optional<RowCall> call = row_call_at(rewriter, seed, rows); !call || call->is_outer) return {};
  std::optional<Candidate> best;
  for (const int64_t outer_elements : {limits->outer_elements, int64_t{0}}) {
    auto found = RegionFinder(rewriter, order, seed, rows, {limits->weight_bytes, outer_elements}).find();
    if (found && (!best || found->seconds_saved > best->seconds_saved)) best = std::move(found);
  }
  return best;
}

/// Regions that pay, and that lie one after another. `refused` has the results of the calls of those that did not pay.
std::vector<Candidate> find_regions(const Rewriter& rewriter, const CallOrder& order,
                                    std::set<const Storage*>& refused) {
  std::vector<Candidate> regions;
  for (int seed = 0, taken = 0; seed < rewriter.size(); seed = std::max(seed + 1, taken)) {
    const std::optional<Product> product = product_at(rewriter, seed);
    if (!product || !product->left.defined() || refused.contains(&storage_of(product->result))) continue;
    std::optional<Candidate> found = region_around(rewriter, order, seed, product->left.size(0));
    if (!found) continue;
    const auto [first, end] = span_of(found->sides);
    for (int step = first; step < end && found->seconds_saved <= 0; ++step) {
      if (found->sides[step] == Side::inside && !rewriter.call(step)->outputs().empty())
        refused.insert(&storage_of(rewriter.call(step)->output()));
    }
    if (found->seconds_saved <= 0) continue;
    if (first >= taken) regions.push_back(std::move(*found));
    taken = end;
  }
  return regions;
}

/// Brings the region's calls together, and gives their new places.
std::vector<int> bring_together(Program& program, const std::vector<Side>& sides) {
  const auto [first, end] = span_of(sides);
  std::vector<Call> calls;
  std::vector<Origin> origins;
  std::vector<int> places;
  for (const Side side : {Side::before, Side::inside, Side::after}) {
    for (int step = first; step < end; ++step) {
      if (sides[step] != side) continue;
      if (side == Side::inside) places.push_back(first + static_cast<int>(calls.size()));
      calls.push_back(std::move(program.calls[step]));
      origins.push_back(std::move(program.origins[step]));
    }
  }
  std::ranges::move(calls, program.calls.begin() + first);
  std::ranges::move(origins, program.origins.begin() + first);
  return places;
}

}  // namespace

void fuse_regions(Program& program) {
  const auto may_begin_one = [](const Call& call) {
    const bool is_product = call.op().name() == "linear" || call.op().name() == "matmul";
    return is_product && call.output().numel() > 0 && call.output().rank() > 1 &&
           region_limits(call.device(), call.output().numel() / call.output().size(-1));
  };
  for (std::set<const Storage*> refused; std::ranges::any_of(program.calls, may_begin_one);) {
    const CallOrder order(program.calls);
    Rewriter searching(program);
    const std::vector<Candidate> regions = find_regions(searching, order, refused);
    std::move(searching).finish();
    if (regions.empty()) return;

    std::vector<std::vector<int>> steps;
    steps.reserve(regions.size());
    for (const Candidate& found : regions) steps.push_back(bring_together(program, found.sides));
    Rewriter rewriter(program);
    for (size_t i = 0; i < regions.size(); ++i) {
      RegionBuilder& builder = *regions[i].builder;
      const bool is_replaced =
          rewriter.replace(steps[i], builder.total_tensors(), [&] { return builder.call(*regions[i].region); });
      require(is_replaced, "a region must write all that others need of its calls");
      program.attachments.push_back(regions[i].region);
    }
    std::move(rewriter).finish();
  }
}

}  // namespace kiln::detail
