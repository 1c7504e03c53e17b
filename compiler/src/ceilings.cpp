#include "kiln/ceilings.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>

#include "kiln/detail/cpu_vectors.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/stopwatch.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/parallel.h"
#include "kiln/ops/factory.h"

#ifdef KILN_WITH_CUDA
#include "kiln/kernel/cuda_error.h"
#endif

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

constexpr int chains = 12;  // enough to hide the latency of two units, and few enough for 16 registers
constexpr int multiply_add_rounds = 1 << 20;

template <int Bytes>
struct FloatVector {
  using Floats [[gnu::vector_size(Bytes)]] = float;
};

template <int Bytes>
float multiply_add(detail::VectorBytes<Bytes> /*width*/, float start) {
  using Floats = typename FloatVector<Bytes>::Floats;
  Floats values[chains];
  for (int i = 0; i < chains; ++i) values[i] = Floats{} + (start + static_cast<float>(i));
  for (int round = 0; round < multiply_add_rounds; ++round) {
#pragma GCC unroll 12  // or at -O2 the chains stay in memory
    for (Floats& value : values) value = value * 0.999F + 0.001F;
  }
  Floats total{};
  for (const Floats& value : values) total += value;
  float result = 0;
  for (size_t lane = 0; lane < Bytes / sizeof(float); ++lane) result += total[lane];
  return result;
}

/// The peak of the instructions that this build of kiln may use.
double measure_cpu_flops(Device /*cpu*/) {
  std::vector<float> results(num_threads());
  const auto on_each_thread = [&] {
    parallel_for(num_threads(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        results[i] = detail::with_widest_vectors([&](auto width) { return multiply_add(width, results[i]); });
    });
  };
  double least = INFINITY;
  for (int i = 0; i < 25; ++i) least = std::min(least, timing::seconds_of(on_each_thread));
  const double lanes = static_cast<double>(detail::vector_bytes()) / sizeof(float);
  return 2.0 * lanes * chains * multiply_add_rounds * num_threads() / least;
}

#ifdef KILN_WITH_CUDA
double gpu_flops(Device device) {
  const detail::gpu::Properties& gpu = detail::gpu::properties(device);
  int kilohertz = 0;
  cuda::check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, device.index()), "asking for the GPU's clock");
  const double lanes = gpu.compute_capability <= 80 ? 64 : 128;
  return gpu.multiprocessors * lanes * 2 * kilohertz * 1e3;
}
#else
double gpu_flops(Device /*device*/) { throw Error("this build has no CUDA"); }
#endif

}  // namespace

double memory_bandwidth(Device device) {
  detail::forbid_in_trace("memory_bandwidth");
  return measured_once(measure_bandwidth, device);
}

double peak_flops(Device device) {
  if (device.is_cuda()) return gpu_flops(device);
  return measured_once(measure_cpu_flops, device);
}

}  // namespace kiln
