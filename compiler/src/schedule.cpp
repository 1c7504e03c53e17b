#include "schedule.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <unordered_map>
#include <utility>

namespace kiln::detail {
namespace {

/// The tasks of lane 0: those that must be there, and the critical path, on which those count as a chain.
std::vector<bool> find_main_tasks(const std::vector<Task>& tasks, Dependencies dependencies) {
  std::vector<double> seconds;
  int previous = -1;
  for (int i = 0; i < std::ssize(tasks); ++i) {
    seconds.push_back(tasks[i].is_remote ? 0 : tasks[i].seconds);
    if (!tasks[i].is_in_order) continue;
    if (previous >= 0) dependencies[i].push_back(previous);
    previous = i;
  }
  std::vector<bool> is_main = find_critical_path(dependencies, seconds);
  for (size_t i = 0; i < tasks.size(); ++i) is_main[i] = (is_main[i] && !tasks[i].is_remote) || tasks[i].is_in_order;
  return is_main;
}

/// Places the tasks one by one, in the order of the list.
class Scheduler {
 public:
  explicit Scheduler(const ScheduleLimits& limits) : limits_(limits) {}

  void add(const Task& task, std::vector<int> needs, bool is_main) {
    const bool is_aside = !is_main && limits_.lanes > 1 && task.held_bytes <= limits_.held_bytes;
    if (is_aside) make_room(task.held_bytes);
    for (const int settled : settled_) {
      if (settled >= 0) needs.push_back(settled);
    }
    double ready = 0;
    for (const int need : needs) ready = std::max(ready, ends_[need]);
    const int lane = is_aside ? choose_lane(needs, ready) : 0;

    ends_.push_back(start_on(lane, ready) + task.seconds);
    schedule_.slots.push_back(slot_on(lane, std::move(needs)));
    schedule_.lanes = std::max(schedule_.lanes, lane + 1);
    tails_[lane] = static_cast<int>(schedule_.slots.size()) - 1;
    if (is_aside) {
      loose_.push_back({task.held_bytes, tails_});
      loose_bytes_ += task.held_bytes;
    }
  }

  Schedule finish() && { return std::move(schedule_); }

 private:
  /// A task beside lane 0 that later ones need not wait for, and the list as it stood with it.
  struct Loose {
    size_t held_bytes;
    LaneTasks tails;
  };

  // Half the limit is freed at once, so that the waits are few, and for tasks that have most likely ended.
  void make_room(size_t bytes) {
    if (loose_bytes_ + bytes <= limits_.held_bytes) return;
    for (; !loose_.empty() && loose_bytes_ + bytes > limits_.held_bytes / 2; loose_.pop_front()) {
      settled_ = loose_.front().tails;
      loose_bytes_ -= loose_.front().held_bytes;
    }
  }

  double start_on(int lane, double ready) const {
    return tails_[lane] < 0 ? ready : std::max(ready, ends_[tails_[lane]]);
  }

  // Of lanes that are free in time, one that ends in a needed task saves a wait.
  int choose_lane(const std::vector<int>& needs, double ready) const {
    const auto rank = [&](int lane) {
      return std::pair(start_on(lane, ready), std::ranges::find(needs, tails_[lane]) == needs.end());
    };
    int best = 1;
    for (int lane = 2; lane < limits_.lanes; ++lane) {
      if (rank(lane) < rank(best)) best = lane;
    }
    return best;
  }

  // The latest needs come first, since a wait for one may cover earlier ones.
  Slot slot_on(int lane, std::vector<int> needs) const {
    Slot slot;
    slot.lane = lane;
    if (tails_[lane] >= 0) follow(slot, tails_[lane]);
    std::ranges::sort(needs, std::greater());
    for (const int need : needs) {
      if (slot.after[schedule_.slots[need].lane] >= need) continue;
      slot.waits.push_back(need);
      follow(slot, need);
    }
    return slot;
  }

  void follow(Slot& slot, int task) const {
    const Slot& earlier = schedule_.slots[task];
    for (int lane = 0; lane < max_lanes; ++lane)
      slot.after[lane] = std::max(slot.after[lane], lane == earlier.lane ? task : earlier.after[lane]);
  }

  ScheduleLimits limits_;
  Schedule schedule_;
  std::vector<double> ends_;      // when each task ends, by the estimates
  LaneTasks tails_ = no_tasks;    // the last so far
  LaneTasks settled_ = no_tasks;  // every later task follows these
  std::deque<Loose> loose_;
  size_t loose_bytes_ = 0;
};

}  // namespace

Dependencies find_dependencies(const std::vector<Task>& tasks) {
  struct History {
    int writer = -1;
    std::vector<int> readers;
  };
  std::unordered_map<int, History> of_buffer;
  Dependencies dependencies(tasks.size());
  for (int i = 0; i < std::ssize(tasks); ++i) {
    std::vector<int>& needs = dependencies[i];
    for (const int buffer : tasks[i].reads) {
      History& history = of_buffer[buffer];
      needs.push_back(history.writer);
      history.readers.push_back(i);
    }
    for (const int buffer : tasks[i].writes) {
      const History history = std::exchange(of_buffer[buffer], {i, {}});
      needs.push_back(history.writer);
      needs.insert(needs.end(), history.readers.begin(), history.readers.end());
    }
    std::erase_if(needs, [i](int need) { return need < 0 || need == i; });
    std::ranges::sort(needs);
    needs.erase(std::unique(needs.begin(), needs.end()), needs.end());
  }
  return dependencies;
}

std::vector<bool> find_critical_path(const Dependencies& dependencies, const std::vector<double>& seconds) {
  std::vector<double> ends(seconds.size());
  std::vector<int> previous(seconds.size(), -1);
  int last = -1;
  for (int i = 0; i < std::ssize(seconds); ++i) {
    for (const int need : dependencies[i]) {
      if (previous[i] < 0 || ends[need] > ends[previous[i]]) previous[i] = need;
    }
    ends[i] = seconds[i] + (previous[i] < 0 ? 0 : ends[previous[i]]);
    if (last < 0 || ends[i] > ends[last]) last = i;
  }
  std::vector<bool> is_critical(seconds.size());
  for (int i = last; i >= 0; i = previous[i]) is_critical[i] = true;
  return is_critical;
}

Schedule make_schedule(const std::vector<Task>& tasks, const ScheduleLimits& limits) {
  const Dependencies dependencies = find_dependencies(tasks);
  const std::vector<bool> is_main = find_main_tasks(tasks, dependencies);
  Scheduler scheduler(limits);
  for (size_t i = 0; i < tasks.size(); ++i) scheduler.add(tasks[i], dependencies[i], is_main[i]);
  return std::move(scheduler).finish();
}

}  // namespace kiln::detail
