#include "kiln/detail/early_launch.cuh"
#include "optimizer/many_tensors.cuh"
#include "optimizer/update.h"

namespace kiln::optim::rules {
namespace {

using cuda::Pack;

template <class Rule, class T, class S>
__device__ __forceinline__ bool is_aligned_for_packs(const Target<Rule, T, S>& target) {
  auto addresses = reinterpret_cast<uintptr_t>(target.parameter) | reinterpret_cast<uintptr_t>(target.gradient);
#pragma unroll
  for (int m = 0; m < Target<Rule, T, S>::slots; ++m) addresses |= reinterpret_cast<uintptr_t>(target.arrays[m]);
  return addresses % 16 == 0;
}

__device__ __forceinline__ void store_copy(const Run<4>& run, void* copy, DType dtype, const Pack<float, 4>& values) {
  if (dtype == DType::bf16) return run.store(static_cast<BFloat16*>(copy), cuda::convert_pack<BFloat16>(values));
  run.store(static_cast<Half*>(copy), cuda::convert_pack<Half>(values));
}

/// Each thread updates 16 bytes of one parameter. While those loads are in flight, the block's first thread reads the
/// step count and works out the step's factors. Only then does it take the parameter's ticket, so the block that takes
/// the last one may advance the count. No block reads what another wrote, and so none needs a fence.
template <class Rule, class T, class S, int Capacity, bool MayClipOrCopy>
__global__ void __launch_bounds__(threads)
    update_kernel(const __grid_constant__ Table<Target<Rule, T, S>, Capacity> table, Rule rule, const S* lr,
                  Extras extras, unsigned* tickets) {
  using C = Compute<T>;
  using Own = Target<Rule, T, S>;
  constexpr int n = cuda::pack_size<T>;
  __shared__ typename Rule::template Step<C> step;
  [[maybe_unused]] __shared__ gradients::Multiply<C> clip;

  const int owner = table.owner_of_block();
  const Own target = table.targets[owner];
  cuda::wait_for_earlier_kernels();
  if (extras.is_skipped()) return;
  const bool is_copy_aligned = !MayClipOrCopy || reinterpret_cast<uintptr_t>(target.copy) % 8 == 0;
  const Run<n> run(blockIdx.x - table.first_block[owner], target.size, is_aligned_for_packs(target) && is_copy_aligned);
  Pack<T, n> values = run.load(target.parameter);
  Pack<T, n> gradients = run.load(target.gradient);
  Pack<S, n> arrays[Own::slots];
#pragma unroll
  for (int m = 0; m != Own::array_count; ++m) arrays[m] = run.load(target.arrays[m]);

  __shared__ int64_t number;
  __shared__ volatile unsigned last_ticket;  // read again at the end, which spares a register
  if (threadIdx.x == 0) {
    last_ticket = table.first_block[owner + 1] - table.first_block[owner] - 1;
    number = *target.steps + 1;
    if constexpr (MayClipOrCopy) clip = extras.start_clip<C>();
    step = rule.at(convert<C>(*lr), number);
  }
  __syncthreads();
  const unsigned ticket = threadIdx.x == 0 ? atomicInc(tickets + owner, last_ticket) : 0;  // the last one wraps to 0

  if (MayClipOrCopy && !clip.is_idle) {
#pragma unroll
    for (int i = 0; i < n; ++i) gradients[i] = convert<T>(clip(convert<C>(gradients[i])));
    run.store(target.gradient, gradients);
  }
#pragma unroll
  for (int i = 0; i < n; ++i) {
    C state[Own::slots];
#pragma unroll
    for (int m = 0; m != Own::array_count; ++m) state[m] = convert<C>(arrays[m][i]);
    values[i] = convert<T>(Own::stepped(step, convert<C>(values[i]), convert<C>(gradients[i]), state));
#pragma unroll
    for (int m = 0; m != Own::array_count; ++m) arrays[m][i] = convert<S>(state[m]);
  }
  run.store(target.parameter, values);
  if constexpr (MayClipOrCopy && std::is_same_v<T, float>) {
    if (target.copy != nullptr) store_copy(run, target.copy, extras.copy_dtype, values);
  }
#pragma unroll
  for (int m = 0; m != Own::array_count; ++m) run.store(target.arrays[m], arrays[m]);
  if (threadIdx.x == 0 && ticket == last_ticket) *target.steps = number;
}

template <class Rule, class T, class S, int Capacity>
void launch_updates(const Call& call) {
  const Places<Rule> at(call);
  auto kernel = update_kernel<Rule, T, S, Capacity, true>;
  if constexpr (std::is_same_v<T, float>) {  // a plain update needs fewer registers, so an SM holds more blocks
    if (call.inputs().size() <= at.norm()) kernel = update_kernel<Rule, T, S, Capacity, false>;
  }
  for_each_table<Target<Rule, T, S>, Capacity>(
      at.count, threads * cuda::pack_size<T>, [&](size_t i) { return Target<Rule, T, S>::of(call, at, i); },
      [&](const auto& table) {
        cuda::launch_early(call, kernel, {table.blocks(), threads}, table, call.attrs<Settings<Rule>>().rule,
                           call.in<S>(Places<Rule>::lr), Extras::of<Rule>(call), call.tickets());
      });
}

template <class Rule>
void run_on_gpu(const Call& call) {
  with_element_types<Rule>(call, [&]<class T, class S>() {
    if (Places<Rule>(call).count <= small_table) return launch_updates<Rule, T, S, small_table>(call);
    launch_updates<Rule, T, S, large_table>(call);
  });
}

template <class Rule>
const Kernel& add_update_kernels() {
  return add_flat_kernels(Rule::op, are_walked_together<Rule>, run_on_gpu<Rule>);
}

const Kernel& sgd_kernel = add_update_kernels<Sgd>();
const Kernel& sgd_momentum_kernel = add_update_kernels<SgdMomentum>();
const Kernel& adam_kernel = add_update_kernels<Adam>();

}  // namespace
}  // namespace kiln::optim::rules
