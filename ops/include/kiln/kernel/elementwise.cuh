#pragma once

#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/elementwise_device.cuh"
#include "kiln/kernel/elementwise.h"

namespace kiln::detail {

/// Dimension 0 is counted in steps of `width` elements.
template <class T, int Arity>
DeviceLoop<T, Arity> device_loop(const ElementwiseLoop& loop, int width) {
  DeviceLoop<T, Arity> steps{loop.rank, loop.count / width, {}, {}, {}};
  for (int dim = 0; dim < loop.rank; ++dim)
    steps.sizes[dim] = cuda::Divider(dim == 0 ? loop.sizes[0] / width : loop.sizes[dim]);
  for (int i = 0; i <= Arity; ++i) {
    steps.arrays[i] = i < Arity ? loop.in[i] : loop.out;
    steps.arrays[i].strides[0] *= width;
  }
  for (int i = 0; i < Arity; ++i) steps.numbers[i] = loop.numbers[i].as<T>();
  return steps;
}

template <class T, int Arity>
FlatOperands<T, Arity> flat_operands(const ElementwiseLoop& loop) {
  FlatOperands<T, Arity> operands{{}, {}, loop.out.data, loop.count};
  for (int i = 0; i < Arity; ++i) {
    operands.in[i] = loop.in[i].data;
    operands.numbers[i] = loop.numbers[i].as<T>();
  }
  return operands;
}

template <class Functor, class In, class Out, int Width, int Arity>
__global__ void __launch_bounds__(elementwise_threads)
    elementwise_flat(const FlatOperands<Compute<In>, Arity> operands) {
  cuda::wait_for_earlier_kernels();
  compute_flat<Functor, In, Out, Width>(operands);
}

template <class Functor, class In, class Out, int Width, int Arity>
__global__ void __launch_bounds__(elementwise_threads)
    elementwise_rows(const __grid_constant__ DeviceLoop<Compute<In>, Arity> loop) {
  cuda::wait_for_earlier_kernels();
  compute_rows<Functor, In, Out, Width>(loop);
}

template <class Functor, class T, int Arity>
__global__ void __launch_bounds__(elementwise_threads)
    elementwise_general(const __grid_constant__ DeviceLoop<T, Arity> loop) {
  compute_general<Functor>(loop);
}

/// Launches a kernel with 16-byte accesses, if the loop has these dtypes and allows one.
template <class Functor, class In, class Out>
bool try_packed(const Call& call, const ElementwiseLoop& loop) {
  constexpr int arity = arity_of<Functor>, width = std::min(cuda::pack_size<In>, cuda::pack_size<Out>);
  const Packing packing = packing_of(loop, dtype_of<In>, dtype_of<Out>, width);
  if (packing == Packing::none) return false;
  const cuda::LaunchShape shape{cuda::blocks_for(loop.count / width, elementwise_threads), elementwise_threads};
  if (packing == Packing::rows) {
    cuda::launch_early(call, elementwise_rows<Functor, In, Out, width, arity>, shape,
                       device_loop<Compute<In>, arity>(loop, width));
  } else {
    cuda::launch_early(call, elementwise_flat<Functor, In, Out, width, arity>, shape,
                       flat_operands<Compute<In>, arity>(loop));
  }
  return true;
}

template <class Functor, class... In>
bool try_each_packed(const Call& call, const ElementwiseLoop& loop) {
  return (try_packed<Functor, In, std::conditional_t<Functor::domain == Domain::predicate, bool, In>>(call, loop) ||
          ...);
}

template <class Functor>
void run_general(const Call& call, const ElementwiseLoop& loop) {
  with_compute_type<Functor>(loop, [&]<class T>() {
    constexpr int arity = arity_of<Functor>;
    cuda::launch(call, elementwise_general<Functor, T, arity>,
                 {cuda::blocks_for(loop.count, elementwise_threads), elementwise_threads},
                 device_loop<T, arity>(loop, 1));
  });
}

template <class Functor>
void run_on_cuda(const Call& call, const ElementwiseLoop& loop) {
  if (!try_each_packed<Functor, float, BFloat16, Half, double>(call, loop)) run_general<Functor>(call, loop);
}

/// `add_elementwise_cuda_kernel` for an op that is seldom used. Only the `Packed` types get kernels with 16-byte
/// accesses, so that there is less to compile.
template <class Functor, class... Packed>
const Kernel& add_lean_cuda_kernel(std::string_view op) {
  return add_precompiled_kernel(op, [](const Call& call) {
    const ElementwiseLoop loop = loop_of(call, Functor::domain);
    if (!(try_each_packed<Functor, Packed>(call, loop) || ...)) run_general<Functor>(call, loop);
  });
}

}  // namespace kiln::detail

namespace kiln {

/// Gives the elementwise op of this name a CUDA kernel that nvcc compiles from its functor, in place of the one that
/// NVRTC would compile at first use.
template <class Functor>
const Kernel& add_elementwise_cuda_kernel(std::string_view op) {
  const auto run = [](const Call& call) { detail::run_on_cuda<Functor>(call, detail::loop_of(call, Functor::domain)); };
  return detail::add_precompiled_kernel(op, run);
}

}  // namespace kiln
