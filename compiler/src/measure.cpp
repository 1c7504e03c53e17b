// The times that `explain` measures.
#include <algorithm>
#include <cmath>
#include <deque>

#include "explain.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/gpu_timing.h"
#include "kiln/detail/stopwatch.h"
#include "passes/views.h"

namespace kiln::detail {
namespace {

constexpr int rounds = 3;  // the fastest counts

/// The contents of some storages, to be put back.
class Snapshot {
 public:
  void add(const Storage& storage) {
    Storage& copy = copies_.emplace_back(storage.device(), storage.bytes());
    copy.allocate();
    copy_bytes(copy, 0, storage, 0, storage.bytes());
    originals_.push_back(&storage);
  }

  void restore() const {
    for (size_t i = 0; i < originals_.size(); ++i) copy_bytes(*originals_[i], 0, copies_[i], 0, copies_[i].bytes());
  }

 private:
  std::vector<const Storage*> originals_;
  std::deque<Storage> copies_;
};

/// What a call both reads and writes, and so would find changed if it ran again.
Snapshot snapshot_in_place_writes(const Call& call) {
  Snapshot snapshot;
  for_each_use(call, [&](const Tensor& tensor, bool is_written) {
    const auto shares = [&](const Tensor& input) { return input.defined() && shares_storage(input, tensor); };
    if (is_written && std::ranges::any_of(call.inputs(), shares)) snapshot.add(storage_of(tensor));
  });
  return snapshot;
}

/// The least of several times, each from the snapshot's state. It leaves that state.
double fastest(const Snapshot& state, const std::function<double()>& time) {
  double least = INFINITY;
  for (int round = 0; round < rounds; ++round) {
    least = std::min(least, time());
    state.restore();
  }
  return least;
}

class Meter {
 public:
  Meter(Program& program, const Blueprint& blueprint, const Boundary& boundary, Executor& executor)
      : program_(program), blueprint_(blueprint), boundary_(boundary), executor_(executor) {}

  Measurement run(const Snapshot& state) {
    Measurement times;
    for (size_t i = 0; i < program_.calls.size(); ++i) {
      times.calls.push_back(time_call(i));
      launch_alone(program_.calls[i]);  // once for real, so that later calls find their inputs
    }
    state.restore();
    if (!executor_.graph_device()) {
      times.step =
          fastest(state, [&] { return wall_seconds([&] { std::ranges::for_each(program_.calls, launch_alone); }); });
      return times;
    }
    times.step_on_one_lane = time_graph(make_schedule(blueprint_.tasks, {.lanes = 1}), state, times.launch_on_host);
    times.step = time_graph(blueprint_.schedule, state, times.launch_on_host);
    return times;
  }

  void synchronize() const {
    for (const Placement& placement : blueprint_.placements) Stream::current(placement.device).synchronize();
    if (executor_.graph_device()) Stream::current(*executor_.graph_device()).synchronize();
  }

 private:
  double wall_seconds(const std::function<void()>& work) const {
    synchronize();
    return timing::seconds_of([&] {
      work();
      synchronize();
    });
  }

  /// One run goes first, so that the GPU is busy while the host queues the timed ones.
  double gpu_seconds(int count, const std::function<void(const Stream&)>& launch) const {
    const Stream stream = Stream::current(*executor_.graph_device());
    const auto start = gpu::make_timestamp(stream.device()), stop = gpu::make_timestamp(stream.device());
    launch(stream);
    start->record(stream);
    for (int i = 0; i < count; ++i) launch(stream);
    stop->record(stream);
    stop->wait();
    return stop->seconds_since(*start) / count;
  }

  // On a GPU the call is repeated inside a graph, where a launch costs what it does in the step.
  double time_call(size_t i) {
    Call& call = program_.calls[i];
    const Snapshot before = snapshot_in_place_writes(call);
    if (!executor_.graph_device()) return fastest(before, [&] { return wall_seconds([&] { launch_alone(call); }); });
    const int repeats = blueprint_.tasks[i + 1].is_in_order ? 8 : 32;
    const auto graph = gpu::capture_lanes(call.device(), 1, [&](gpu::LaneCapture& capture) {
      for (int repeat = 0; repeat < repeats; ++repeat) executor_.launch(i, capture.stream(0), 0);
    });
    const auto launch = [&](const Stream& stream) { graph->launch(stream, {}); };
    return fastest(before, [&] { return gpu_seconds(1, launch); }) / repeats;
  }

  double time_graph(const Schedule& schedule, const Snapshot& state, double& launch_on_host) {
    const auto graph = executor_.make_graph(schedule);
    std::vector<double> launches;
    const auto launch = [&](const Stream& stream) {
      launches.push_back(timing::seconds_of([&] { graph->launch(stream, boundary_.transfers()); }));
    };
    const double seconds = fastest(state, [&] { return gpu_seconds(8, launch); });
    std::ranges::sort(launches);
    launch_on_host = launches[launches.size() / 2];
    return seconds;
  }

  Program& program_;
  const Blueprint& blueprint_;
  const Boundary& boundary_;
  Executor& executor_;
};

}  // namespace

Measurement measure(Program& program, const Blueprint& blueprint, const Boundary& boundary, Executor& executor) {
  Meter meter(program, blueprint, boundary, executor);
  meter.synchronize();
  Snapshot state;
  std::unordered_set<const Storage*> settled;  // in the arena, or saved already
  for (const auto& storage : program.temporaries) settled.insert(storage.get());
  for (const Call& call : program.calls) {
    for_each_use(call, [&](const Tensor& tensor, bool is_written) {
      if (is_written && settled.insert(&storage_of(tensor)).second) state.add(storage_of(tensor));
    });
  }
  for (const Program::Load& load : program.loads) {
    if (load.is_written) state.add(storage_of(load.tensor));
  }
  try {
    Measurement times = meter.run(state);
    meter.synchronize();
    return times;
  } catch (...) {
    state.restore();
    throw;
  }
}

}  // namespace kiln::detail
