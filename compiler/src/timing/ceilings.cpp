#include "kiln/ceilings.h"

#include <map>
#include <mutex>
#include <tuple>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/stopwatch.h"
#include "kiln/detail/trace.h"
#include "kiln/ops/factory.h"

namespace kiln {
namespace {

using Measure = double (*)(Device);

double measured_once(Measure measure, Device device) {
  static std::mutex mutex;
  static std::map<std::tuple<uintptr_t, DeviceType, int>, double> known;
  const std::lock_guard lock(mutex);
  const int variant = device.is_cpu() ? num_threads() : device.index();
  double& value = known[{reinterpret_cast<uintptr_t>(measure), device.type(), variant}];
  if (value == 0) value = measure(device);
  return value;
}

double measure_bandwidth(Device device) {
  const Tensor x = ones({int64_t{1} << (device.is_cuda() ? 27 : 25)}, {DType::f32, device});
  const Op& neg = find_op("neg");
  const Kernel& kernel = detail::choose_kernel(detail::CallAccess::infer(neg, {x}, {}));
  return neg.cost({x}).bytes / timing::seconds_per_call(neg, kernel, [&] { return TensorList{x}; }, {});
}

}  // namespace

double memory_bandwidth(Device device) {
  detail::forbid_in_trace("memory_bandwidth");
  return measured_once(measure_bandwidth, device);
}

double peak_flops(Device device) {
  if (device.is_cuda()) return timing::gpu_flops(device);
  return measured_once([](Device) { return timing::measure_cpu_flops(); }, device);
}

}  // namespace kiln
