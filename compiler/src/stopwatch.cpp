#include "kiln/detail/stopwatch.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/lane_graph.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::timing {
namespace {

using detail::CallAccess;

constexpr size_t cold_bytes = size_t{256} << 20;
constexpr size_t most_copies = 64;
constexpr size_t least_graph_calls = 16;
/// Long enough that the wait for a GPU at the end of a sample does not count.
constexpr double sample_seconds = 5e-3;

/// A call that is ready to launch, with its operands as the dispatcher would give them to this kernel.
Call prepare(const Op& op, const Kernel& kernel, TensorList inputs, const Attrs& attrs) {
  Call call = CallAccess::infer(op, std::move(inputs), attrs);
  for (const Tensor& output : call.outputs()) detail::storage_of(output).allocate();
  for (TensorList* list : {&CallAccess::inputs(call), &CallAccess::outputs(call)}) {
    for (Tensor& operand : *list) {
      if (operand.defined() && !kernel.strided) operand = operand.contiguous();
    }
  }
  CallAccess::set_kernel(call, kernel);
  const detail::gpu::DeviceScope scope(call.device());
  const size_t scratch = kernel.scratch == nullptr ? 0 : kernel.scratch(call);
  if (scratch > 0) CallAccess::scratch(call) = empty({static_cast<int64_t>(scratch)}, {DType::u8, call.device()});
  return call;
}

size_t footprint(const Call& call) {
  size_t bytes = call.scratch_bytes();
  for (const TensorList* list : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& operand : *list) bytes += operand.defined() ? operand.nbytes() : 0;
  }
  return bytes;
}

}  // namespace

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double seconds_per_call(const Op& op, const Kernel& kernel, const std::function<TensorList()>& make_inputs,
                        const Attrs& attrs) {
  std::vector<Call> calls;
  for (size_t bytes = 0; bytes < cold_bytes && calls.size() < most_copies; bytes += footprint(calls.back()))
    calls.push_back(prepare(op, kernel, make_inputs(), attrs));

  const Stream stream = Stream::current(calls.front().device());
  // A copy to or from the host waits for the GPU, which a graph cannot.
  const bool as_graph =
      stream.device().is_cuda() &&
      std::ranges::all_of(calls.front().outputs(), [&](const Tensor& out) { return out.device() == stream.device(); });
  const size_t passes = as_graph ? (least_graph_calls + calls.size() - 1) / calls.size() : 1;
  const auto launch_all = [&](const Stream& on) {
    for (size_t i = 0; i < passes * calls.size(); ++i) CallAccess::launch(calls[i % calls.size()], on);
  };
  const auto capture = [&](detail::gpu::LaneCapture& lanes) { launch_all(lanes.stream(0)); };
  const auto graph = as_graph ? detail::gpu::capture_lanes(stream.device(), 1, capture) : nullptr;
  const auto time_rounds = [&](int rounds) {
    return seconds_of([&] {
      for (int i = 0; i < rounds; ++i) as_graph ? graph->launch(stream, {}) : launch_all(stream);
      stream.synchronize();
    });
  };

  time_rounds(1);  // touches the pages, and finishes the copies
  const int rounds = static_cast<int>(std::clamp(sample_seconds / time_rounds(1), 1.0, 1000.0));
  std::array<double, 5> samples{};
  for (double& sample : samples) sample = time_rounds(rounds);
  std::ranges::sort(samples);
  return samples[samples.size() / 2] / static_cast<double>(rounds * passes * calls.size());
}

}  // namespace kiln::timing
