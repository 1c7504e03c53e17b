// The times that `explain` gives as a step's floor.
#include <unistd.h>

#include <algorithm>
#include <list>
#include <map>

#include "explain.h"
#include "in_place.h"
#include "kiln/ceilings.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {
namespace {

double cache_bytes(Device device) {
  if (device.is_cuda()) return static_cast<double>(gpu::properties(device).l2_bytes);
  return static_cast<double>(std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L) +
                             std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 0L) * num_threads());
}

/// Reading alone is faster than the mix that `memory_bandwidth` measures: on a CPU, each written line is read first.
double fastest_bandwidth(Device device) { return memory_bandwidth(device) * (device.is_cuda() ? 1.15 : 2); }

/// How many times faster than its f32 lanes a GPU's matrix units multiply 16-bit floats. TF32 runs at half that.
double matrix_speedup(int compute_capability) {
  if (compute_capability == 80 || compute_capability == 90) return 16;
  return compute_capability >= 100 && compute_capability < 120 ? 32 : 8;
}

double operations_per_second(const Call& call) {
  const double plain = peak_flops(call.device());
  if (!call.device().is_cuda()) return plain;
  const double matrix = plain * matrix_speedup(gpu::properties(call.device()).compute_capability);
  const auto is_half = [](const Tensor& input) { return input.defined() && size_of(input.dtype()) == 2; };
  return std::ranges::any_of(call.inputs(), is_half) ? matrix : allow_tf32() ? matrix / 2 : plain;
}

/// A device's last cache, which holds the storages that were used last.
class CacheModel {
 public:
  explicit CacheModel(Device device) : capacity_(cache_bytes(device)) {}

  /// The bytes that must come from memory, or go to it. What a write pushes out is not counted: it may be dead by then.
  double use(const Tensor& tensor, bool is_read) {
    const Storage* const storage = &storage_of(tensor);
    const auto bytes = static_cast<double>(std::min(tensor.nbytes(), span_bytes(impl_of(tensor))));
    double room = capacity_;
    auto entry = recent_.begin();
    for (; entry != recent_.end() && entry->first != storage && room > 0; ++entry) room -= entry->second;
    const bool is_held = entry != recent_.end() && room > 0;
    recent_.erase(entry, is_held ? std::next(entry) : recent_.end());
    recent_.emplace_front(storage, bytes);
    return std::max(0.0, bytes - (!is_read ? capacity_ : is_held ? room : 0));
  }

 private:
  double capacity_;
  std::list<std::pair<const Storage*, double>> recent_;  // the latest first, with the bytes that were used
};

}  // namespace

// The first round only fills the caches, as the replay before would.
Floor floor_of(const Program& program) {
  std::map<std::pair<DeviceType, int>, CacheModel> caches;
  Floor floor;
  for (int round = 0; round < 2; ++round) {
    floor = {};
    for (const Call& call : program.calls) {
      const Device device = call.device();
      CacheModel& cache = caches.try_emplace({device.type(), device.index()}, device).first->second;
      const Cost cost = is_in_place(call) ? Cost() : cost_of(call);
      double missed = 0;
      for (const Tensor& input : call.inputs()) missed += input.defined() ? cache.use(input, true) : 0;
      for (const Tensor& output : call.outputs()) missed += cache.use(output, false);
      missed = std::min(missed, cost.bytes);
      floor.total = {floor.total.bytes + cost.bytes, floor.total.operations + cost.operations};
      floor.uncached_bytes += missed;
      if (missed > 0 && round > 0) floor.moving += missed / fastest_bandwidth(device);
      floor.computing += cost.operations / operations_per_second(call);
    }
  }
  return floor;
}

}  // namespace kiln::detail
