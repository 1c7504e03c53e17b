// Small f32 products, whose time is latency. A block makes 32 by 32 elements of c, so that even a small c spreads over
// the GPU. Its 8 warps take turns along k, 16 terms at a time, and read their operands straight into registers: a k of
// 256 is in flight all at once. Their sums meet in shared memory, in a fixed order, and the epilogue follows.
//
// A *line* is a row of a or a column of b. Lane 4g + t holds terms 4t to 4t + 3 of lines 4g to 4g + 3 of each operand,
// a square that takes four 16-byte loads whichever way the operand lies. It sums rows 4g to 4g + 3 by columns 8t to
// 8t + 7 of c. The matrix units number lines and terms otherwise, which a sum of products does not mind.
#include "kiln/detail/early_launch.cuh"
#include "kiln/detail/kernel_tools.h"
#include "matmul/products.h"

namespace kiln::detail {
namespace {

constexpr int tile = small_product_tile;
constexpr int warps = 8;
constexpr int threads = warps * cuda::warp_size;
constexpr int turn_terms = 16;
constexpr int turns_in_flight = 2;

using Four = cuda::Pack<float, 4>;
using Square = float[4][4];  // [line][term]
using Sums = float[4][8];    // [row][column]

/// Which way an operand's 16-byte loads run, if it allows any.
enum class Loads : uint8_t { along_terms, along_lines, single };

struct Lines {
  const float* first;
  int count, line_stride, term_stride;
};

struct Product {
  Lines a, b;
  int terms;
  float* c;
  int c_stride;
  bool c_takes_fours;
  Epilogue epilogue;
  const float* side;  // the bias, the relu's output, or null
  int side_stride;
  float* row_sums;
};

/// What lies outside the operand reads as zero.
template <Loads How>
__device__ __forceinline__ void load_square(Square& square, const Lines& from, int line, int term, int terms) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Four four{};
    if constexpr (How == Loads::along_terms) {
      if (line + i < from.count && term < terms)
        four = cuda::load<4>(from.first + ((line + i) * from.line_stride + term));
    } else if constexpr (How == Loads::along_lines) {
      if (line < from.count && term + i < terms)
        four = cuda::load<4>(from.first + ((term + i) * from.term_stride + line));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (line + i < from.count && term + j < terms)
          four[j] = from.first[(line + i) * from.line_stride + (term + j) * from.term_stride];
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) (How == Loads::along_lines ? square[j][i] : square[i][j]) = four[j];
  }
}

/// A warp's turn in full precision, with each lane fetching the squares that it needs from the others.
__device__ __forceinline__ void multiply_in_f32(Sums& sums, const Square& a, const Square& b) {
  const int g = threadIdx.x % cuda::warp_size / 4, t = threadIdx.x % 4;
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int term = 0; term < 4; ++term) {
      float left[4];
#pragma unroll
      for (int row = 0; row < 4; ++row) left[row] = __shfl_sync(0xFFFFFFFFU, a[row][term], 4 * g + holder);
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const float right = __shfl_sync(0xFFFFFFFFU, b[column % 4][term], 4 * (2 * t + column / 4) + holder);
#pragma unroll
        for (int row = 0; row < 4; ++row) sums[row][column] += left[row] * right;
      }
    }
  }
}

#if __CUDA_ARCH__ >= 800
/// The matrix units would cut the low bits off, which biases a sum.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

/// A warp's turn on the matrix units. To an instruction, a lane's two rows are g and g + 8, its two terms t and t + 4,
/// its line of b is column g, and its sums are columns 2t and 2t + 1: the lines that groups 2t and 2t + 1 gave.
__device__ __forceinline__ void multiply_in_tf32(Sums& sums, const Square& a, const Square& b) {
#pragma unroll
  for (int term = 0; term < 4; term += 2) {
#pragma unroll
    for (int row = 0; row < 4; row += 2) {
#pragma unroll
      for (int line = 0; line < 4; ++line) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sums[row][line]), "+f"(sums[row][line + 4]), "+f"(sums[row + 1][line]), "+f"(sums[row + 1][line + 4])
            : "r"(round_to_tf32(a[row][term])), "r"(round_to_tf32(a[row + 1][term])),
              "r"(round_to_tf32(a[row][term + 1])), "r"(round_to_tf32(a[row + 1][term + 1])),
              "r"(round_to_tf32(b[line][term])), "r"(round_to_tf32(b[line][term + 1])));
      }
    }
  }
}
#else
__device__ __forceinline__ void multiply_in_tf32(Sums& sums, const Square& a, const Square& b) {
  multiply_in_f32(sums, a, b);
}
#endif

__device__ __forceinline__ void add_lines(Four& totals, const Square& a) {
#pragma unroll
  for (int i = 0; i < 4; ++i) totals[i] += (a[i][0] + a[i][1]) + (a[i][2] + a[i][3]);
}

/// What the warps of a block have summed.
struct Shares {
  Four of_c[warps][tile][tile / 4];
  Four of_rows[threads];  // each thread's sums of its four lines of a; registers have no room for them

  /// Neighbouring groups of lanes swap their places in pairs, and so write to different banks.
  __device__ __forceinline__ Four& at(int warp, int row, int four) { return of_c[warp][row][four ^ (row / 4 % 2)]; }
};

__device__ __forceinline__ void write_four(const Product& p, int row, int column, Four values, const Four& side) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (p.epilogue == Epilogue::relu_grad) {
      if (side[j] <= 0) values[j] = 0;
    } else {
      values[j] += side[j];
      if (p.epilogue == Epilogue::relu && values[j] < 0) values[j] = 0;
    }
  }
  if (row >= p.a.count || column >= p.b.count) return;
  float* const to = p.c + (row * p.c_stride + column);
  if (p.c_takes_fours) return cuda::store(to, values);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (column + j < p.b.count) to[j] = values[j];
  }
}

template <Loads OfA, Loads OfB, bool Tf32>
__global__ void __launch_bounds__(threads, Tf32&& OfA != Loads::single && OfB != Loads::single ? 2 : 1)
    multiply_small(const Product p) {
  __shared__ Shares shares;
  const int thread = threadIdx.x, warp = thread / cuda::warp_size, g = thread % cuda::warp_size / 4, t = thread % 4;
  const int top = blockIdx.y * tile, left = blockIdx.x * tile;
  constexpr int round_terms = warps * turn_terms, flight_terms = turns_in_flight * round_terms;
  cuda::wait_for_earlier_kernels();

  Square a[turns_in_flight], b[turns_in_flight];
  const auto load_turn = [&](int slot, int start) {
    int line = 4 * g;
    asm volatile("" : "+r"(line));  // or the compiler keeps every address in registers, and spills the operands
    load_square<OfA>(a[slot], p.a, top + line, start + 4 * t, p.terms);
    load_square<OfB>(b[slot], p.b, left + line, start + 4 * t, p.terms);
  };
#pragma unroll
  for (int slot = 0; slot < turns_in_flight; ++slot) load_turn(slot, warp * turn_terms + slot * round_terms);

  Sums sums = {};
  const bool sums_rows = p.epilogue == Epilogue::row_sums && blockIdx.x == 0;
  if (sums_rows) shares.of_rows[thread] = {};
#pragma unroll 1
  for (int first = warp * turn_terms; first < p.terms; first += flight_terms) {
#pragma unroll
    for (int slot = 0; slot < turns_in_flight; ++slot) {
      const int start = first + slot * round_terms;
      Tf32 ? multiply_in_tf32(sums, a[slot], b[slot]) : multiply_in_f32(sums, a[slot], b[slot]);
      if (sums_rows) add_lines(shares.of_rows[thread], a[slot]);
      if (first + flight_terms < p.terms) load_turn(slot, start + flight_terms);
    }
  }

  // The four elements of c that this thread writes in the end. What they need loads while the warps meet.
  const int row = thread / (tile / 4), four = thread % (tile / 4), column = left + 4 * four;
  Four side{};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (p.side != nullptr && top + row < p.a.count && column + j < p.b.count)
      side[j] = p.side[(top + row) * p.side_stride + column + j];
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    shares.at(warp, 4 * g + i, 2 * t) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
    shares.at(warp, 4 * g + i, 2 * t + 1) = {sums[i][4], sums[i][5], sums[i][6], sums[i][7]};
  }
  __syncthreads();

  Four total{};
#pragma unroll
  for (int from = 0; from < warps; ++from) {
    const Four share = shares.at(from, row, four);
#pragma unroll
    for (int j = 0; j < 4; ++j) total[j] += share[j];
  }
  write_four(p, top + row, column, total, side);
  if (sums_rows && thread < tile && top + thread < p.a.count) {
    float of_row = 0;
#pragma unroll
    for (int from = 0; from < 4 * warps; ++from)
      of_row += shares.of_rows[from / 4 * cuda::warp_size + thread / 4 * 4 + from % 4][thread % 4];
    p.row_sums[top + thread] = of_row;
  }
}

/// Whether runs of `length` elements split into aligned fours.
bool takes_fours(const MatrixLayout& layout, int64_t length) {
  return layout.alignment == 16 && layout.leading % 4 == 0 && length % 4 == 0;
}

struct Side {
  Lines lines;
  Loads loads;

  Side(const void* first, const MatrixLayout& layout, bool lies_along_terms, int64_t count, int64_t terms) {
    const int leading = static_cast<int>(layout.leading);
    lines = {static_cast<const float*>(first), static_cast<int>(count), lies_along_terms ? leading : 1,
             lies_along_terms ? 1 : leading};
    loads = lies_along_terms ? Loads::along_terms : Loads::along_lines;
    if (!takes_fours(layout, lies_along_terms ? terms : count)) loads = Loads::single;
  }
};

using Multiply = void (*)(Product);

template <Loads OfA>
constexpr Multiply tf32_kernels[] = {multiply_small<OfA, Loads::along_terms, true>,
                                     multiply_small<OfA, Loads::along_lines, true>,
                                     multiply_small<OfA, Loads::single, true>};

Multiply kernel_for(Loads of_a, Loads of_b) {
  if (!allow_tf32()) return multiply_small<Loads::single, Loads::single, false>;
  constexpr const Multiply* by_a[] = {tf32_kernels<Loads::along_terms>, tf32_kernels<Loads::along_lines>,
                                      tf32_kernels<Loads::single>};
  return by_a[static_cast<int>(of_a)][static_cast<int>(of_b)];
}

void run(const Call& call, const ProductOp& op) {
  const Gemm gemm = op.gemm_of(call).value();
  const GemmOperands operands = op.operands_of(call);
  const Side a(operands.a, gemm.a, !gemm.a.transposed, gemm.m, gemm.k);
  const Side b(operands.b, gemm.b, gemm.b.transposed, gemm.n, gemm.k);
  const Product product{.a = a.lines,
                        .b = b.lines,
                        .terms = static_cast<int>(gemm.k),
                        .c = static_cast<float*>(operands.c),
                        .c_stride = static_cast<int>(gemm.c.leading),
                        .c_takes_fours = takes_fours(gemm.c, gemm.n),
                        .epilogue = op.epilogue,
                        .side = call.in<float>(2),
                        .side_stride = op.is_linear ? 0 : b.lines.count,
                        .row_sums = op.epilogue == Epilogue::row_sums ? call.out<float>(1) : nullptr};
  const dim3 blocks(cuda::blocks_for(gemm.n, tile), cuda::blocks_for(gemm.m, tile));
  cuda::launch_early(call, kernel_for(a.loads, b.loads), {blocks, threads}, product);
}

/// Whether the grid holds the product, and an int each of its offsets.
bool fits(const Gemm& gemm) {
  const auto fits_int = [](const MatrixLayout& layout, int64_t rows, int64_t columns) {
    return (layout.transposed ? columns : rows) * layout.leading < int64_t{1} << 30;
  };
  return gemm.dtype == DType::f32 && gemm.batch == 1 && std::max({gemm.m, gemm.n, gemm.k}) <= 1 << 20 &&
         fits_int(gemm.a, gemm.m, gemm.k) && fits_int(gemm.b, gemm.k, gemm.n) && fits_int(gemm.c, gemm.m, gemm.n);
}

const bool registered = [] {
  for (const ProductOp& op : product_ops) {
    const auto accepts = [op](const Call& call) {
      const auto gemm = op.gemm_of(call);
      return gemm && fits(*gemm);
    };
    const auto suits = [op](const Call& call) {
      if (!allow_tf32() || gpu::properties(call.device()).compute_capability < 80) return false;
      const auto gemm = op.gemm_of(call);
      return gemm && is_small(*gemm);
    };
    add_kernel(op.name, {.name = "small",
                         .device = DeviceType::cuda,
                         .priority = 20,
                         .strided = true,
                         .accepts = accepts,
                         .suits = suits,
                         .run = [op](const Call& call) { run(call, op); },
                         .may_overlap = true,
                         .has_epilogue = true});
  }
  return true;
}();

}  // namespace
}  // namespace kiln::detail
