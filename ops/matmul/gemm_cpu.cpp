// The CPU's kernels of the product ops: they choose a way to multiply, and widen 16-bit operands for it.
#include <algorithm>

#include "kiln/detail/fused_products.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/parallel.h"
#include "matmul/cpu_product.h"

namespace kiln::detail {
namespace {

/// A product with a vector reads its matrix once, and has no time to copy it into panels.
bool suits_tiles(const Gemm& gemm) {
  return gemm.dtype == DType::f32 && gemm.batch > 0 && gemm.m > 1 && gemm.n > 1 && gemm.k > 0;
}

size_t tile_bytes(const Gemm& gemm) { return suits_tiles(gemm) ? tiled_scratch_bytes(gemm) : 0; }

/// A batch of products so small that setting up any other way would take most of the time.
bool is_tiny(const Gemm& gemm) { return gemm.batch > 1 && gemm.k < 16 && gemm.m * gemm.n * (gemm.k + 1) <= 40; }

/// It takes one element of c at a time through a run of the batch, so that the loop over the run is the long one.
void multiply_tiny(const Gemm& gemm, const TiledOperands& operands) {
  constexpr int64_t run = 128;
  const int64_t a_step = step_across(gemm.a), b_step = step_down(gemm.b), elements = gemm.m * gemm.n;
  parallel_for(ceil_div(gemm.batch, run) * elements, grain_for(run * (gemm.k + 1)), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task / elements * run, row = task % elements / gemm.n, column = task % gemm.n;
      const int64_t a = row * step_down(gemm.a), b = column * step_across(gemm.b);
      for (int64_t i = first, last = std::min(first + run, gemm.batch); i < last; ++i) {
        float sum = operands.bias != nullptr ? operands.bias[column] : 0;
        for (int64_t term = 0; term < gemm.k; ++term) {
          sum += operands.a[a + i * gemm.a.batch_stride + term * a_step] *
                 operands.b[b + i * gemm.b.batch_stride + term * b_step];
        }
        *element_at(operands.c, gemm.c, i, row, column) = sum;
      }
    }
  });
}

void multiply_floats(const Gemm& gemm, const TiledOperands& operands, std::span<std::byte> scratch) {
  if (is_tiny(gemm)) return multiply_tiny(gemm, operands);
  suits_tiles(gemm) ? multiply_in_tiles(gemm, operands, scratch) : multiply_with_vector(gemm, operands);
}

/// A batch of matrices and its f32 copy, which keeps the orientation and leaves no gaps.
struct Widened {
  MatrixLayout narrow, wide;
  int64_t matrices, lines;

  Widened(const MatrixLayout& layout, int64_t batch, int64_t rows, int64_t columns)
      : narrow(layout),
        wide{layout.transposed ? rows : columns, layout.batch_stride == 0 ? 0 : rows * columns, layout.transposed},
        matrices(layout.batch_stride == 0 ? 1 : batch),
        lines(layout.transposed ? columns : rows) {}

  int64_t numel() const { return matrices * lines * wide.leading; }

  template <class To, class From>
  void copy(To* to, const MatrixLayout& to_layout, const From* from, const MatrixLayout& from_layout) const {
    if (wide.leading == 0) return;  // an empty tensor has no address to step from
    parallel_for(matrices * lines, grain_for(wide.leading), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const From* line = from + i / lines * from_layout.batch_stride + i % lines * from_layout.leading;
        std::transform(line, line + wide.leading,
                       to + i / lines * to_layout.batch_stride + i % lines * to_layout.leading,
                       [](From value) { return convert<To>(value); });
      }
    });
  }
};

struct WidenedGemm {
  Widened a, b, c;
  Gemm wide;

  explicit WidenedGemm(const Gemm& gemm)
      : a(gemm.a, gemm.batch, gemm.m, gemm.k),
        b(gemm.b, gemm.batch, gemm.k, gemm.n),
        c(gemm.c, gemm.batch, gemm.m, gemm.n),
        wide{DType::f32, gemm.batch, gemm.m, gemm.n, gemm.k, a.wide, b.wide, c.wide} {}

  /// Of the copies and the bias, in whole cache lines. The tiles' scratch follows.
  size_t bytes() const { return ceil_div(a.numel() + b.numel() + c.numel() + wide.n, int64_t{16}) * 64; }
};

template <class T, class Out>
void multiply_widened(const Call& call, const Gemm& gemm, const GemmOperands& operands) {
  const WidenedGemm copies(gemm);
  const auto& [a, b, c, wide] = copies;
  auto* wide_a = call.scratch<float>();
  float* wide_b = wide_a + a.numel();
  float* wide_c = wide_b + b.numel();
  float* wide_bias = operands.bias != nullptr ? wide_c + c.numel() : nullptr;
  a.copy(wide_a, a.wide, static_cast<const T*>(operands.a), a.narrow);
  b.copy(wide_b, b.wide, static_cast<const T*>(operands.b), b.narrow);
  if (wide_bias != nullptr) std::copy_n(static_cast<const T*>(operands.bias), gemm.n, wide_bias);
  multiply_floats(wide, {wide_a, wide_b, wide_c, wide_bias},
                  std::span(call.scratch(), call.scratch_bytes()).subspan(copies.bytes()));
  c.copy(static_cast<Out*>(operands.c), c.narrow, wide_c, c.wide);
}

size_t scratch_bytes(const Call& /*call*/, const Gemm& gemm) {
  if (gemm.dtype == compute_dtype(gemm.dtype)) return tile_bytes(gemm);
  const WidenedGemm copies(gemm);
  return copies.bytes() + tile_bytes(copies.wide);
}

TiledOperands as_floats(const GemmOperands& operands) {
  return {static_cast<const float*>(operands.a), static_cast<const float*>(operands.b), static_cast<float*>(operands.c),
          static_cast<const float*>(operands.bias)};
}

void run(const Call& call, const Gemm& gemm, const GemmOperands& operands) {
  with_floating(gemm.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<T, double>) {
      multiply_with_eigen(gemm, operands);
    } else if constexpr (std::is_same_v<T, float>) {
      multiply_floats(gemm, as_floats(operands), {call.scratch(), call.scratch_bytes()});
    } else if (call.output().dtype() == DType::f32) {
      multiply_widened<T, float>(call, gemm, operands);
    } else {
      multiply_widened<T, T>(call, gemm, operands);
    }
  });
}

std::optional<EpiloguePlan> plan_on_cpu(const Call& call, const Savings& savings) {
  const std::optional<Gemm> gemm = gemm_of(call);
  if (savings.launches == 0 || !gemm || !suits_tiles(*gemm) || !call.output().is_contiguous()) return {};
  if (call.outputs().size() > 1 && call.output().rank() != 2) return {};
  const auto in_tiles = [gemm = *gemm](const Call& launched, const Epilogue& epilogue) {
    TiledOperands operands = as_floats(operands_of(launched));
    if (launched.outputs().size() > 1) operands.row_sums = launched.out<float>(1);
    operands.epilogue = &epilogue;
    multiply_in_tiles(gemm, operands, {launched.scratch(), launched.scratch_bytes()});
  };
  return EpiloguePlan{.name = "blocked", .run = in_tiles, .scratch = tiled_scratch_bytes(*gemm)};
}

const bool registered = add_gemm_kernels({"blocked", DeviceType::cpu, scratch_bytes, run}) &&
                        add_product_host(DeviceType::cpu, {plan_on_cpu});

}  // namespace

void multiply_floats(float* c, const FloatMatrix& a, const FloatMatrix& b, const float* bias,
                     std::vector<std::byte>& scratch) {
  const Gemm gemm{
      DType::f32, 1, a.rows, b.columns, a.columns, {a.leading, 0, a.is_transposed}, {b.leading, 0, b.is_transposed},
      {b.columns}};
  constexpr size_t line = 64;
  scratch.resize(std::max(scratch.size(), tile_bytes(gemm) + line));
  multiply_floats(gemm, {a.data, b.data, c, bias},
                  std::span(scratch).subspan(-reinterpret_cast<uintptr_t>(scratch.data()) % line));
}

}  // namespace kiln::detail
