#include "blueprint.h"

#include <algorithm>
#include <unordered_map>

#include "in_place.h"
#include "kiln/detail/weight_update.h"
#include "memory_plan.h"

namespace kiln::detail {
namespace {

// Rough figures for a large GPU. They only rank paths, and tell small calls from those that fill the device.
constexpr double launch_seconds = 2e-6;
constexpr double bytes_per_second = 2.5e12;
constexpr double operations_per_second = 200e12;
constexpr double filling_seconds = 6e-6;
constexpr double remote_seconds = 20e-6;
constexpr double remote_bytes_per_second = 100e9;

double busy_seconds(const Cost& cost) {
  return std::max(cost.bytes / bytes_per_second, cost.operations / operations_per_second);
}

/// Numbers a program's storages as buffers, the temporaries first. One that lies inside another is a buffer of no
/// bytes, and each use of it counts as a read of the other, which keeps that alive.
class Buffers {
 public:
  explicit Buffers(const Program& program) : temporaries_(program.temporaries) {
    for (const auto& storage : temporaries_) number_of(*storage);
    for (const Call& call : program.calls) {
      for (const Inlay& inlay : inlays_of(call)) inlays_.emplace(inlay.piece, inlay);
    }
  }

  /// Notes that the tensor needs its memory.
  Buffer& operator[](const Tensor& tensor) { return list_[use(holder_of(storage_of(tensor)))]; }

  void add_use(Task& task, const Tensor& tensor, bool is_written) {
    const Storage& storage = storage_of(tensor);
    const int number = number_of(storage), holder = use(holder_of(storage));
    (is_written ? task.writes : task.reads).push_back(number);
    if (holder != number) task.reads.push_back(holder);
    task.held_bytes += holder == number ? list_[number].bytes : storage.bytes();
  }

  std::vector<Placement> place(const std::vector<Task>& tasks, const Schedule& schedule) const {
    std::vector<Placement> placements;
    for (const auto& storage : temporaries_) {
      if (std::ranges::find(placements, storage->device(), &Placement::device) == placements.end())
        placements.push_back(place_on(storage->device(), tasks, schedule));
    }
    return placements;
  }

 private:
  int number_of(const Storage& storage) {
    const auto [place, is_new] = numbers_.try_emplace(&storage, static_cast<int>(list_.size()));
    if (is_new) list_.emplace_back();
    return place->second;
  }

  const Storage& holder_of(const Storage& storage) const {
    const auto inlay = inlays_.find(&storage);
    return inlay != inlays_.end() ? *inlay->second.whole : storage;
  }

  int use(const Storage& storage) {
    const int number = number_of(storage);
    if (number < std::ssize(temporaries_)) list_[number].bytes = storage.bytes();
    return number;
  }

  Placement place_on(Device device, const std::vector<Task>& tasks, const Schedule& schedule) const {
    std::vector<Buffer> here = list_;
    for (size_t i = 0; i < temporaries_.size(); ++i) {
      if (temporaries_[i]->device() != device) here[i].bytes = 0;
    }
    const MemoryPlan plan = plan_memory(here, tasks, schedule);
    Placement placement{device, plan.bytes, {}};
    for (size_t i = 0; i < temporaries_.size(); ++i) {
      if (here[i].bytes > 0) placement.offsets.emplace_back(temporaries_[i], plan.offsets[i]);
      const auto inlay = inlays_.find(temporaries_[i].get());
      if (inlay == inlays_.end() || temporaries_[i]->device() != device) continue;
      placement.offsets.emplace_back(temporaries_[i],
                                     plan.offsets[numbers_.at(inlay->second.whole)] + inlay->second.offset);
    }
    return placement;
  }

  const std::vector<std::shared_ptr<Storage>>& temporaries_;
  std::unordered_map<const Storage*, int> numbers_;
  std::unordered_map<const Storage*, Inlay> inlays_;  // by piece
  std::vector<Buffer> list_;
};

Task task_of(const Call& call, Buffers& buffers) {
  Task task;
  for_each_use(call, [&](const Tensor& tensor, bool is_written) { buffers.add_use(task, tensor, is_written); });
  if (is_in_place(call)) return task;
  const Kernel& kernel = CallAccess::kernel(call);
  if (kernel.is_remote) {
    task.seconds = remote_seconds + cost_of(call).bytes / remote_bytes_per_second;
    task.is_remote = true;
    return task;
  }
  const double busy = busy_seconds(cost_of(call));
  task.seconds = launch_seconds + busy;
  // An update's blocks are small and short, so they fit into the gaps that other calls leave.
  const bool fills_the_gpu = busy > filling_seconds && !weight_update_of(call);
  task.is_in_order = fills_the_gpu || (call.device().is_cuda() && !kernel.may_overlap);
  return task;
}

Task copying_task(const TensorList& tensors, bool are_written, Buffers& buffers) {
  Task task;
  Cost cost;
  for (const Tensor& tensor : tensors) {
    buffers.add_use(task, tensor, are_written);
    cost.bytes += 2 * static_cast<double>(tensor.nbytes());
  }
  task.seconds = tensors.empty() ? 0 : launch_seconds + busy_seconds(cost);
  task.is_in_order = tensors.empty() || busy_seconds(cost) > filling_seconds;
  return task;
}

}  // namespace

std::optional<Device> find_only_gpu(const Program& program) {
  if (program.calls.empty()) return {};
  const Device device = program.calls.front().device();
  bool is_only = device.is_cuda();
  for (const Call& call : program.calls)
    for_each_use(call, [&](const Tensor& tensor, bool) { is_only = is_only && tensor.device() == device; });
  return is_only ? std::optional(device) : std::nullopt;
}

Blueprint make_blueprint(const Program& program, const ScheduleLimits& limits) {
  TensorList filled = program.words, emptied;
  for (const Program::Load& load : program.loads) {
    filled.push_back(load.tensor);
    if (load.is_written) emptied.push_back(load.tensor);
  }
  for (const Program::Output& output : program.outputs) {
    if (!output.is_lent) emptied.push_back(output.bytes);
  }

  Blueprint blueprint;
  Buffers buffers(program);
  blueprint.tasks.push_back(copying_task(filled, true, buffers));
  for (const Call& call : program.calls) blueprint.tasks.push_back(task_of(call, buffers));
  blueprint.tasks.push_back(copying_task(emptied, false, buffers));

  // A copy that the graph cannot make comes before the first task or after the last, and `explain` runs the calls again
  // on the last inputs.
  for (const Tensor& tensor : filled) buffers[tensor].is_needed_at_start = buffers[tensor].is_needed_at_end = true;
  for (const Program::Output& output : program.outputs) buffers[output.bytes].is_needed_at_end = true;

  blueprint.schedule = make_schedule(blueprint.tasks, limits);
  blueprint.placements = buffers.place(blueprint.tasks, blueprint.schedule);
  return blueprint;
}

}  // namespace kiln::detail
