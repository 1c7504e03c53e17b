#include "memory_plan.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <map>
#include <numeric>
#include <span>

namespace kiln::detail {
namespace {

constexpr LaneTasks all_tasks = {INT_MAX, INT_MAX, INT_MAX, INT_MAX};

/// When a buffer must keep its contents.
struct Lifetime {
  LaneTasks after = all_tasks;  // these have ended before any use of it starts
  LaneTasks last = no_tasks;    // its last use on each lane
  int first = INT_MAX;          // its first in the list

  bool ends_before(const Lifetime& other) const {
    bool before = true;
    for (int lane = 0; lane < max_lanes; ++lane) before &= last[lane] <= other.after[lane];
    return before;
  }
};

std::vector<Lifetime> find_lifetimes(const std::vector<Buffer>& buffers, const std::vector<Task>& tasks,
                                     const Schedule& schedule) {
  std::vector<Lifetime> lifetimes(buffers.size());
  for (int i = 0; i < std::ssize(tasks); ++i) {
    const Slot& slot = schedule.slots[i];
    for (const std::vector<int>* used : {&tasks[i].reads, &tasks[i].writes}) {
      for (const int buffer : *used) {
        Lifetime& lifetime = lifetimes[buffer];
        lifetime.first = std::min(lifetime.first, i);
        lifetime.last[slot.lane] = i;
        for (int lane = 0; lane < max_lanes; ++lane)
          lifetime.after[lane] = std::min(lifetime.after[lane], slot.after[lane]);
      }
    }
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].is_needed_at_start) lifetimes[i].after.fill(INT_MIN);
    if (buffers[i].is_needed_at_end) lifetimes[i].last = all_tasks;
  }
  return lifetimes;
}

struct Placed {
  size_t begin, end;
  Lifetime lifetime;
};

/// The lowest offset at which a buffer meets none that is alive with it. `placed` is in the order of offsets.
size_t first_fit(const std::vector<Placed>& placed, size_t bytes, const Lifetime& lifetime) {
  size_t offset = 0;
  for (const Placed& other : placed) {
    if (other.begin >= offset + bytes) break;
    if (other.end > offset && !other.lifetime.ends_before(lifetime) && !lifetime.ends_before(other.lifetime))
      offset = other.end;
  }
  return offset;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// Blocks in four sizes to each doubling, which pass from one buffer to the next.
class Pool {
 public:
  /// Buffers come in the order of their first uses. A new block is taken from the end of the plan.
  size_t place(size_t bytes, const Lifetime& lifetime, MemoryPlan& plan) {
    bytes = round_up(bytes, std::max(plan_alignment, std::bit_floor(bytes) / 4));
    std::map<unsigned, Queue>& queues = blocks_[bytes];
    const auto has_free = [&](const auto& entry) {
      return !entry.second.empty() && entry.second.begin()->second.lifetime.ends_before(lifetime);
    };
    const auto free = std::ranges::find_if(queues, has_free);
    const size_t offset = free != queues.end() ? free->second.extract(free->second.begin()).mapped().begin : plan.bytes;
    plan.bytes = std::max(plan.bytes, offset + bytes);

    unsigned lanes = 0;
    for (const int last : lifetime.last) lanes = lanes * 2 + (last >= 0 ? 1 : 0);
    queues[lanes].emplace(std::ranges::max(lifetime.last), Placed{offset, offset + bytes, lifetime});
    return offset;
  }

 private:
  using Queue = std::multimap<int, Placed>;  // by last use

  // By size, and by the lanes that used them, so that a lane which nothing waits for holds up no other's blocks.
  std::map<size_t, std::map<unsigned, Queue>> blocks_;
};

}  // namespace

// The largest go first, and the small ones fill the gaps between them.
MemoryPlan plan_memory(const std::vector<Buffer>& buffers, const std::vector<Task>& tasks, const Schedule& schedule,
                       size_t most_fitted) {
  const std::vector<Lifetime> lifetimes = find_lifetimes(buffers, tasks, schedule);
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t i) { return buffers[i].bytes == 0; });
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return buffers[a].bytes > buffers[b].bytes; });

  MemoryPlan plan{std::vector<size_t>(buffers.size())};
  std::vector<Placed> placed;
  for (const size_t i : std::span(order).first(std::min(order.size(), most_fitted))) {
    const size_t bytes = round_up(buffers[i].bytes, plan_alignment);
    const size_t offset = plan.offsets[i] = first_fit(placed, bytes, lifetimes[i]);
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::begin), {offset, offset + bytes, lifetimes[i]});
    plan.bytes = std::max(plan.bytes, offset + bytes);
  }

  const std::span rest = std::span(order).subspan(placed.size());
  std::ranges::stable_sort(rest, {}, [&](size_t i) { return lifetimes[i].first; });
  Pool pool;
  for (const size_t i : rest) plan.offsets[i] = pool.place(buffers[i].bytes, lifetimes[i], plan);
  return plan;
}

}  // namespace kiln::detail
