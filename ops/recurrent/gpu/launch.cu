// Host code only, but for a kernel that never runs.
#include <tuple>

#include "kiln/detail/remembered.h"
#include "kiln/kernel/cuda.cuh"
#include "recurrent/gpu/plan.h"

namespace kiln::recurrent {
namespace {

__global__ void stand_in_for_steps() {}

/// A cluster must fit into one group of multiprocessors, and only the driver knows the groups.
Card ask_for_card(Device device) {
  const detail::gpu::Properties& gpu = detail::gpu::properties(device);
  Card card{gpu.max_shared_bytes, gpu.compute_capability >= 80, {0, gpu.multiprocessors}};
  if (gpu.compute_capability < 90) return card;
  const detail::gpu::DeviceScope scope(device);
  const auto* kernel = reinterpret_cast<const void*>(stand_in_for_steps);
  detail::allow_shared_bytes(kernel, device, card.shared_bytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  for (unsigned blocks = 2; blocks <= most_cluster_blocks; ++blocks) {
    cudaLaunchAttribute size{};
    size.id = cudaLaunchAttributeClusterDimension;
    size.val.clusterDim = {blocks, 1, 1};
    const cudaLaunchConfig_t config{dim3(blocks), dim3(256), card.shared_bytes, nullptr, &size, 1};
    if (cudaOccupancyMaxActiveClusters(&card.clusters[blocks], kernel, &config) != cudaSuccess)
      card.clusters[blocks] = 0;
  }
  cudaGetLastError();  // a size that the GPU lacks is no failure
  return card;
}

const Card& card_of(Device device) {
  return detail::remembered(device.index(), [&] { return ask_for_card(device); });
}

auto key_of(const Problem& p, Device device) {
  return std::tuple(device.index(), p.is_grad, p.dtype, p.state_dtype, p.gates, p.hidden, p.batch, p.is_weight_aligned,
                    allow_tf32());
}

const std::optional<Plan>& plan_of(const Problem& problem, Device device) {
  return detail::remembered(key_of(problem, device), [&] { return best_plan(problem, card_of(device), allow_tf32()); });
}

detail::rtc::Function function_of(const Problem& problem, Device device) {
  return detail::remembered(key_of(problem, device), [&] {
    return detail::rtc::load(source_of(problem, plan_of(problem, device).value()), device, "recurrent_steps");
  });
}

void launch_steps(const Call& call, const Problem& problem) {
  const Plan& plan = plan_of(problem, call.device()).value();
  auto arguments = arguments_of<void, void>(call, problem);
  void* addresses[] = {&arguments};
  const unsigned blocks = ceil_div(arguments.batch, plan.rows) * plan.blocks, threads = plan.threads;
  const detail::rtc::Grid grid{{blocks, 1, 1}, {threads, 1, 1}, static_cast<unsigned>(plan.shared_bytes)};
  detail::rtc::launch(function_of(problem, call.device()), grid, addresses, call.stream());
}

Kernel on_chip_kernel(bool is_grad) {
  const auto prepare = [=](const Call& call) {
    function_of(problem_of(call, is_grad), call.device());
    return size_t{0};
  };
  return {.name = "on_chip",
          .device = DeviceType::cuda,
          .accepts = [=](const Call& call) { return plan_of(problem_of(call, is_grad), call.device()).has_value(); },
          .scratch = prepare,
          .run = [=](const Call& call) { launch_steps(call, problem_of(call, is_grad)); },
          .may_overlap = true};
}

const Kernel& steps_on_gpu = add_kernel("recurrent_steps", on_chip_kernel(false));
const Kernel& steps_grad_on_gpu = add_kernel("recurrent_steps_grad", on_chip_kernel(true));

}  // namespace

bool suits_gpu(const Problem& problem, Device device) {
  Problem of_grad = problem;
  of_grad.is_grad = true;
  const std::optional<Plan>&forward = plan_of(problem, device), &back = plan_of(of_grad, device);
  if (!forward || !back) return false;
  const double time = forward->time_of(problem.steps) + back->time_of(problem.steps);
  return time < time_in_other_ops(problem, card_of(device), allow_tf32()) && detail::rtc::why_unavailable().empty();
}

}  // namespace kiln::recurrent
