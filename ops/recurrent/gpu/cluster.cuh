#pragma once

#include "kiln/kernel/access.cuh"

// Messages between the blocks of a cluster, from compute capability 9.0. A thread writes straight into another block's
// shared memory, and the bytes are counted there by a barrier as they land. That takes one trip between the blocks.
// The barrier of the whole cluster takes longer, and would also wait for each thread's stores to global memory.
namespace kiln::recurrent {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// It lies in shared memory. Messages are numbered from 0, and take turns on two barriers and two buffers. So nobody
/// asks whether a buffer is free: a block sends message n + 2 only after it has had n + 1 from every block, and each
/// sent that only after it had finished reading n.
struct Mailbox {
  uint64_t barriers[2];

  /// The whole cluster calls it, before any message.
  __device__ __forceinline__ void open() {
    if (threadIdx.x < 2)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barriers + threadIdx.x)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  /// Likewise after the last, since no block may end while a message of its own is on its way.
  __device__ __forceinline__ void close() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  /// Writes 8 or 16 bytes of a message into a block of the cluster, at the place that `to` has in this block.
  template <class Value>
  __device__ __forceinline__ void send(int message, int block, const void* to, const Value& value) const {
    const auto there = [&](const void* here) {
      uint32_t address;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(here)), "r"(block));
      return address;
    };
    const auto words = detail::bit_cast<cuda::Pack<uint32_t, sizeof(Value) / 4>>(value);
    if constexpr (sizeof(Value) == 8) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];"
                   :
                   : "r"(there(to)), "r"(there(barriers + (message & 1))), "r"(words[0]), "r"(words[1])
                   : "memory");
    } else {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(there(to)), "r"(there(barriers + (message & 1))), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                     "r"(words[3])
                   : "memory");
    }
  }

  /// The whole block waits until a message of so many bytes, from all blocks together, has landed.
  __device__ __forceinline__ void receive(int message, int bytes) {
    const uint32_t barrier = shared_address(barriers + (message & 1));
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    for (int has_landed = 0; has_landed == 0;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(has_landed)
                   : "r"(barrier), "r"((message >> 1) & 1)
                   : "memory");
    }
  }
};

}  // namespace kiln::recurrent
