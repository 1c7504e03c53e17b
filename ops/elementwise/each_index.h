#pragma once

#include "kiln/detail/kernel_tools.h"

// Kernels for both devices from one functor. `Functor<T>` is made from the call, and does the work of one index below
// its `count`; T is the floating dtype of input 0.
namespace kiln::detail {

#ifdef __CUDACC__

template <class Functor>
__global__ void each_index_kernel(const Functor functor) {
  for (int64_t i = cuda::thread_index(); i < functor.count; i += cuda::thread_count()) functor(i);
}

template <template <class> class Functor>
void each_index_on_cuda(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    constexpr int threads = 128;
    const Functor<T> functor(call);
    cuda::launch(call, each_index_kernel<Functor<T>>, {cuda::blocks_for(functor.count, threads), threads}, functor);
  });
}

#else

template <template <class> class Functor>
void each_index_on_cpu(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    constexpr int64_t work = 64;  // for an index, roughly
    const Functor<T> functor(call);
    parallel_for(functor.count, grain_for(work), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) functor(i);
    });
  });
}

#endif

}  // namespace kiln::detail
