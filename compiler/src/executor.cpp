#include "executor.h"

#include <algorithm>

#include "kiln/detail/gpu.h"

namespace kiln::detail {

void ObservedLaunches::launch(const Call& call, const Origin& origin, const std::function<void()>& run) {
  end_all_but(std::ranges::mismatch(open_, origin.ranges).in1 - open_.begin());
  while (open_.size() < origin.ranges.size()) {
    open_.push_back(origin.ranges[open_.size()]);
    begin_range(*open_.back());
  }
  observe({call, origin, Stream::current(call.device())}, run);
}

void ObservedLaunches::end_all_but(size_t count) {
  for (; open_.size() > count; open_.pop_back()) end_range();
}

void launch_alone(Call& call) { CallAccess::launch(call, Stream::current(call.device())); }

Executor::Executor(Program& program, const Blueprint& blueprint, const Boundary& boundary, std::optional<Device> gpu)
    : program_(program), blueprint_(blueprint), boundary_(boundary), gpu_(gpu) {
  const auto note = [&](const Tensor& tensor, bool /*is_written*/) {
    const Stream stream = Stream::current(tensor.device());
    if (used_.insert(&storage_of(tensor)).second) storage_of(tensor).record_use(stream);
    if (std::find(streams_.begin(), streams_.end(), stream) == streams_.end()) streams_.push_back(stream);
  };
  for (const Call& call : program.calls) for_each_use(call, note);
  if (!gpu) return;
  // Its own, since a graph may run on any stream, and a set for each lane.
  tickets_ = empty({blueprint.schedule.lanes, Call::ticket_count}, {DType::i32, *gpu});
  const std::vector<std::byte> zero(tickets_.nbytes());  // `zeros` would show in a profile of the step
  gpu::copy_to_device(address_of(tickets_), zero.data(), zero.size(), Stream::current(*gpu));
  note(tickets_, false);
}

void Executor::launch(size_t call, const Stream& stream, int lane) {
  auto* const tickets = reinterpret_cast<unsigned*>(address_of(tickets_));
  CallAccess::launch(program_.calls[call], stream, tickets + lane * Call::ticket_count);
}

std::unique_ptr<gpu::LaneGraph> Executor::make_graph(const Schedule& schedule) {
  const std::vector<Slot>& slots = schedule.slots;
  std::vector<bool> is_awaited(slots.size());
  for (const Slot& slot : slots) {
    for (const int task : slot.waits) is_awaited[task] = true;
  }
  return gpu::capture_lanes(*gpu_, schedule.lanes, [&](gpu::LaneCapture& capture) {
    for (int task = 0; task < std::ssize(slots); ++task) {
      const int lane = slots[task].lane;
      for (const int earlier : slots[task].waits) capture.wait(lane, earlier);
      if (task == 0) {
        capture.add_transfers(lane, boundary_.loads());
      } else if (task == std::ssize(slots) - 1) {
        capture.add_transfers(lane, boundary_.stores());
      } else {
        launch(task - 1, capture.stream(lane), lane);
      }
      if (is_awaited[task]) capture.mark(lane, task);
    }
  });
}

void Executor::capture() {
  if (!gpu_) return;
  graph_.reset();
  // A library's handle and plans belong to a thread, which may not be the one that traced. No capture may make them.
  const gpu::DeviceScope scope(*gpu_);
  for (const Call& call : program_.calls) {
    if (const auto& scratch = CallAccess::kernel(call).scratch) scratch(call);
  }
  graph_ = make_graph(blueprint_.schedule);
}

void Executor::take_current_streams() {
  for (Stream& last : streams_) {
    const Stream now = Stream::current(last.device());
    if (now == last) continue;
    now.wait(last);
    for (const Storage* storage : used_) {
      if (storage->device() == now.device()) storage->record_use(now);
    }
    last = now;
  }
}

void Executor::run() {
  if (is_observed()) return run_observed();
  if (graph_ != nullptr) return graph_->launch(Stream::current(*gpu_), boundary_.transfers());
  for (Call& call : program_.calls) launch_alone(call);
}

void Executor::run_observed() {
  const bool as_graph = graph_ != nullptr && !needs_single_launches();
  if (as_graph) graph_->launch(Stream::current(*gpu_), boundary_.transfers());
  ObservedLaunches launches;
  for (size_t i = 0; i < program_.calls.size(); ++i) {
    launches.launch(program_.calls[i], program_.origins[i], [&] {
      if (!as_graph) launch_alone(program_.calls[i]);
    });
  }
}

}  // namespace kiln::detail
