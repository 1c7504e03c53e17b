#pragma once

#include "kiln/detail/tensor_map.h"
#include "kiln/kernel/access.cuh"

// The instructions of compute capability 9.0 that products and attention need. They compile only for the target sm_90a.
// A *group* is four neighbouring warps, which run a matrix instruction together. examples/lessons/14_hopper explains
// them.
namespace kiln::detail::hopper {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

/// A barrier in shared memory. A *phase* ends when its threads have arrived and the bytes that they announced have
/// landed, and then the next begins.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// At the same barrier in this block of the cluster.
  __device__ __forceinline__ void arrive_in(unsigned block) {
    asm volatile(
        "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
            shared_address(this)),
        "r"(block)
        : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// Waits for the end of an even phase (0) or an odd one (1). At the start, an odd one counts as just ended.
  __device__ __forceinline__ void wait(int parity) {
    for (int has_ended = 0; has_ended == 0;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                   : "=r"(has_ended)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    }
  }
};

/// Lets the copy engine and the matrix units see what this thread has written to shared memory.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts to copy the box with this first element, to a multiple of 1024 bytes. The barrier counts what lands.
__device__ __forceinline__ void copy_box(unsigned to, const TensorMap& map, int row, int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}

/// The same into both blocks of a cluster of two, each of which counts it at its own barrier.
__device__ __forceinline__ void copy_box_to_both(unsigned to, const TensorMap& map, int row, int column,
                                                 Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(uint16_t{3})
      : "memory");
}

/// The same for one head of a tensor that `heads_map` describes.
__device__ __forceinline__ void copy_box(unsigned to, const TensorMap& map, int batch, int head, int row, int column,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&barrier))
      : "memory");
}

/// A pixel of a batch of images.
struct Pixel {
  int image, row, column;
};

/// The same for images that `pixel_map` describes. Its walks start at `first`, and each pixel that they reach is then
/// moved down and across by up to 255.
__device__ __forceinline__ void copy_pixels(unsigned to, const TensorMap& map, Pixel first, uint16_t down,
                                            uint16_t across, int channel, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(channel), "r"(first.column), "r"(first.row), "r"(first.image), "r"(shared_address(&barrier)),
      "h"(across), "h"(down)
      : "memory");
}

/// Starts to copy a box the other way, less what lies outside the tensor.
__device__ __forceinline__ void send_box(unsigned from, const TensorMap& map, int batch, int head, int row,
                                         int column) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
               "r"(column), "r"(row), "r"(head), "r"(batch), "r"(from)
               : "memory");
}

/// Waits until the boxes that this thread sent have left shared memory.
__device__ __forceinline__ void wait_until_sent() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// The block's barrier number `id`, from 1 to 15, for `threads` threads. Those that only `signal` do not wait.
__device__ __forceinline__ void meet(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void signal(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Waits for all threads of the cluster, which then see the barriers that this thread has started.
__device__ __forceinline__ void meet_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

/// Writes 16 by 16 elements that a warp holds as it does sums. Lane l gives the address of row l % 16, at column
/// l / 16 * 8.
__device__ __forceinline__ void write_square(void* row, const cuda::Pack<uint32_t, 4>& pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// How the matrix units find an operand in swizzled boxes of 64 columns. Its fields count 16 bytes: the address,
/// the step from box to box, and that from eight rows to the next eight.
__device__ __forceinline__ uint64_t describe_boxes(unsigned address, int box_rows = 64) {
  const uint64_t box = box_rows * 128 / 16, eight_rows = 1024 / 16, swizzled = 1;
  return address / 16 % (1 << 14) | box << 16 | eight_rows << 32 | swizzled << 62;
}

/// The same for 8 lines by 16 terms, in 256 bytes with no swizzle.
__device__ __forceinline__ uint64_t describe_plain(unsigned address) {
  constexpr uint64_t half = 128 / 16;
  return address / 16 % (1 << 14) | half << 16 | half << 32;
}

// A group's products run while its threads go on. They are queued between these two calls, as one batch.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `Running` batches are unfinished.
template <int Running>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

/// A group's 64 rows of sums. Warp w has 16 of them. Its lane 4g + t holds columns 8j + 2t and the next: those of row
/// 16w + g at places 4j and 4j + 1, and those of the row 8 below at the two places after.
template <int Columns>
struct Sums {
  float at[Columns / 2];

  /// Call it before the first product and after the last wait. The compiler moves no use of the sums across it.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i) asm volatile("" : "+f"(at[i])::"memory");
  }

  // The instruction names each register, so each width has a text of its own.
  // clang-format off
#define KILN_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define KILN_NAMES_8 "%0,%1,%2,%3"
#define KILN_NAMES_32 KILN_NAMES_8 ",%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define KILN_NAMES_64 KILN_NAMES_32 ",%16,%17,%18,%19" KILN_TEN(2) ",%30,%31"
#define KILN_NAMES_96 KILN_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define KILN_NAMES_128 KILN_NAMES_96 ",%48,%49" KILN_TEN(5) ",%60,%61,%62,%63"
#define KILN_NAMES_160 KILN_NAMES_128 ",%64,%65,%66,%67,%68,%69" KILN_TEN(7)
#define KILN_NAMES_192 KILN_NAMES_160 KILN_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define KILN_NAMES_256 \
  KILN_NAMES_192 ",%96,%97,%98,%99" KILN_TEN(10) KILN_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define KILN_4(i) "+f"(at[i]), "+f"(at[i + 1]), "+f"(at[i + 2]), "+f"(at[i + 3])
#define KILN_16(i) KILN_4(i), KILN_4(i + 4), KILN_4(i + 8), KILN_4(i + 12)
#define KILN_32(i) KILN_16(i), KILN_16(i + 16)
#define KILN_TYPED(type, n, operands, ...)                                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" KILN_NAMES_##n "}, " operands ";" \
               : __VA_ARGS__ : KILN_INPUTS)
#define KILN_WIDTH(n, ...)                                                                          \
  if constexpr (Columns == n && std::is_same_v<T, Half>) KILN_TYPED("f16", n, __VA_ARGS__);         \
  if constexpr (Columns == n && !std::is_same_v<T, Half>) KILN_TYPED("bf16", n, __VA_ARGS__)

  /// Queues the product of 16 terms, which is added to the sums, or else replaces them. An operand is *along lines* if
  /// each row of its boxes holds one term, and not one row of a or one column of b.
  template <class T, bool AAlongLines, bool BAlongLines, bool Adds = true>
  __device__ __forceinline__ void multiply(uint64_t a, uint64_t b) {
#define KILN_INPUTS "l"(a), "l"(b), "n"(int{Adds}), "n"(int{AAlongLines}), "n"(int{BAlongLines})
    KILN_WIDTH(8, "%4, %5, %6, 1, 1, %7, %8", KILN_4(0));
    KILN_WIDTH(32, "%16, %17, %18, 1, 1, %19, %20", KILN_16(0));
    KILN_WIDTH(64, "%32, %33, %34, 1, 1, %35, %36", KILN_32(0));
    KILN_WIDTH(96, "%48, %49, %50, 1, 1, %51, %52", KILN_32(0), KILN_16(32));
    KILN_WIDTH(128, "%64, %65, %66, 1, 1, %67, %68", KILN_32(0), KILN_32(32));
    KILN_WIDTH(160, "%80, %81, %82, 1, 1, %83, %84", KILN_32(0), KILN_32(32), KILN_16(64));
    KILN_WIDTH(192, "%96, %97, %98, 1, 1, %99, %100", KILN_32(0), KILN_32(32), KILN_32(64));
    KILN_WIDTH(256, "%128, %129, %130, 1, 1, %131, %132", KILN_32(0), KILN_32(32), KILN_32(64), KILN_32(96));
#undef KILN_INPUTS
  }

  /// The same for a b along lines, and an a that the threads hold as they would 16 columns of sums.
  template <class T>
  __device__ __forceinline__ void multiply(const cuda::Pack<uint32_t, 4>& a, uint64_t b) {
#define KILN_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
    KILN_WIDTH(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", KILN_32(0));
    KILN_WIDTH(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", KILN_32(0), KILN_32(32));
#undef KILN_INPUTS
  }
  // clang-format on

  /// The 16 columns from this one on, rounded to T, as `multiply` and `write_square` take them.
  template <class T>
  __device__ __forceinline__ cuda::Pack<uint32_t, 4> square(int column) const {
    cuda::Pack<float, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = at[column / 2 + i];
    return bit_cast<cuda::Pack<uint32_t, 4>>(cuda::convert_pack<T>(values));
  }
};

/// A place in a ring of stages, and whether the ring has been gone round an odd number of times.
struct Turn {
  int stage = 0, parity = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

}  // namespace kiln::detail::hopper
