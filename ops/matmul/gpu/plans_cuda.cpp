// Which of kiln's own kernels runs a product that has an epilogue, and whether that is faster than cuBLASLt and a
// further launch.
#include <algorithm>
#include <tuple>

#include "kiln/detail/epilogue.h"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "matmul/gpu/operands.h"

namespace kiln::detail::product {
namespace {

constexpr const char* arguments_type = "product::Arguments";

std::string in_source(Loads loads) {
  constexpr const char* names[] = {"along_terms", "along_lines", "single"};
  return concat("product::Loads::", names[static_cast<int>(loads)]);
}

unsigned blocks_along(int64_t count, int64_t per_block) { return static_cast<unsigned>(ceil_div(count, per_block)); }

EpiloguePlan plan_small(const Call& call, const Gemm& gemm, int gates) {
  const Loads of_a = loads_of_a(gemm), of_b = loads_of_b(gemm);
  const std::string function = concat("product::small::multiply<", in_source(of_a), ", ", in_source(of_b), ", true, ",
                                      call.outputs().size() > 1 ? "true, " : "false, ", gates, '>');
  return {.name = "small",
          .run =
              [gemm](const Call& launched, const Epilogue& epilogue) {
                const Arguments arguments = arguments_of(launched, gemm);
                const BlockGrid grid{blocks_along(gemm.n, small_tile), blocks_along(gemm.m, small_tile)};
                epilogue.launch(0, grid, &arguments);
              },
          .header = "matmul/gpu/small_product.cuh",
          .bodies = {{function, arguments_type, small_threads, small_blocks_at_once(of_a, of_b)}},
          .width = width_dividing(gemm.n, 4)};
}

/// Whether it is small, but would leave so few blocks with so many terms that a second launch costs less.
bool is_narrow_and_deep(const Gemm& gemm) {
  return is_small(gemm) && blocks_along(gemm.m, small_tile) * blocks_along(gemm.n, small_tile) <= 16 && gemm.k >= 768 &&
         loads_of_a(gemm) != Loads::single && loads_of_b(gemm) != Loads::single;
}

/// How tiled_product.cuh shares a product out.
struct Tiling {
  Gemm gemm;
  int64_t element_bytes, multiprocessors;
  int64_t rows, columns, depth;  // of a tile, and of a stage
  int64_t stages = 3, splits = 1, split_terms;

  Tiling(const Gemm& product, const gpu::Properties& device)
      : gemm(product),
        element_bytes(static_cast<int64_t>(size_of(gemm.dtype))),
        multiprocessors(device.multiprocessors),
        rows(covering(gemm.m, 16, 64)),
        columns(covering(gemm.n, 16, 64)),
        depth(covering(gemm.k * element_bytes, 32, 128) / element_bytes),
        split_terms(gemm.k) {
    // Taller tiles read b less often, and shorter ones spread a small c over the GPU.
    if ((tiles() <= 4 && gemm.k >= 4096) || is_narrow_and_deep(gemm)) {
      split();
    } else if (tiles() >= 8 * multiprocessors && gemm.m > rows) {
      rows *= 2;
    } else if (tiles() < multiprocessors) {
      rows = std::min<int64_t>(rows, 32);
    }
  }

  /// A product of a few microseconds waits mostly for latency, so it gets more blocks, with less for each to do.
  void split() {
    const bool is_short = gemm.m * gemm.n * gemm.k * element_bytes <= int64_t{1} << 27;
    if (is_short) std::tie(rows, columns) = std::pair(std::min<int64_t>(rows, 32), std::min<int64_t>(columns, 32));
    const int64_t blocks = (is_short ? 4 : 2) * multiprocessors, least_steps = is_short ? 2 : 4;
    const int64_t wanted = std::min(std::max<int64_t>(blocks / tiles(), 1), gemm.k / (least_steps * depth));
    split_terms = ceil_div(gemm.k, wanted * depth) * depth;
    splits = ceil_div(gemm.k, split_terms);
    stages = 4;
  }

  /// The least power of two between these that is `count` or more.
  static int64_t covering(int64_t count, int64_t least, int64_t most) {
    return least >= count || least >= most ? least : covering(count, 2 * least, most);
  }

  int64_t tiles() const { return ceil_div(gemm.m, rows) * ceil_div(gemm.n, columns); }
  int64_t steps() const { return ceil_div(split_terms, depth); }
  unsigned threads() const { return 32 * blocks_along(rows, 32) * blocks_along(columns, 32); }

  std::string panel(int64_t count, Loads loads, int gates = 1) const {
    return concat("product::tiled::Panel<", type_in_source(gemm.dtype), ", ", count, ", ", depth, ", ",
                  in_source(loads), ", ", gates, '>');
  }
  int64_t panel_bytes(int64_t count, Loads loads) const {
    return loads == Loads::along_lines ? depth * (count + 8) * element_bytes : count * (depth * element_bytes + 16);
  }
  /// The ring's, or the finished tile's.
  size_t shared_bytes(DType out) const {
    const int64_t stage = panel_bytes(rows, loads_of_a(gemm)) + panel_bytes(columns, loads_of_b(gemm));
    return std::max<size_t>(std::min(stages, steps()) * stage, rows * (columns + 8) * (splits > 1 ? 4 : size_of(out)));
  }
};

// Both kernels move the same bytes, so the difference is in the arithmetic and the latency that those do not hide. The
// figures are an H100's, in microseconds and for each multiprocessor, rounded so that a tie goes to the library.
bool beats_library(const Tiling& tiling, DType out, const Savings& savings) {
  constexpr double memory_rate = 25e3, cache_rate = 50e3;  // bytes
  constexpr double launch_us = 1, step_us = 0.35;
  const Gemm& g = tiling.gemm;
  const double own_rate = g.dtype == DType::f32 ? 0.57e6 : 0.8e6, library_rate = g.dtype == DType::f32 ? 2e6 : 4e6;
  const auto each = [&](auto amount) {
    return static_cast<double>(amount) / static_cast<double>(tiling.multiprocessors);
  };
  const double moving = each((g.m + g.n) * g.k * tiling.element_bytes + g.m * g.n * size_of(out)) / memory_rate;
  const int64_t padded = tiling.tiles() * tiling.rows * tiling.columns * ceil_div(g.k, tiling.depth) * tiling.depth;
  double own = std::max(each(2 * padded) / own_rate, static_cast<double>(tiling.steps() - 2) * step_us);
  double library = std::max(moving, each(2 * g.m * g.n * g.k) / library_rate);
  // Without 16-byte accesses, this kernel needs more instructions, and the library also wastes bandwidth.
  if (loads_of_a(g) == Loads::single || loads_of_b(g) == Loads::single || g.n % packed_width(out) != 0) {
    own *= 3;
    library *= 2;
  }
  if (tiling.splits > 1) library += launch_us;  // it is slow to add its own parts
  return std::max(own, moving) < library + savings.launches * launch_us + each(savings.bytes) / cache_rate;
}

EpiloguePlan plan_tiled(const Call& call, const Tiling& tiling, int gates) {
  const Gemm& gemm = tiling.gemm;
  const DType out = call.output().dtype();
  const Split split{tiling.splits, tiling.split_terms};
  const std::string function =
      concat("product::tiled::multiply", split.count > 1 ? "_part<" : "<", type_in_source(gemm.dtype), ", ",
             type_in_source(out), ", ", row_sum_type(call), ", ", tiling.panel(tiling.rows, loads_of_a(gemm)), ", ",
             tiling.panel(tiling.columns, loads_of_b(gemm), gates), ", ", tiling.stages, '>');
  const BlockGrid grid{static_cast<unsigned>(tiling.tiles()), static_cast<unsigned>(tiling.splits),
                       tiling.shared_bytes(out)};
  const auto run = [=](const Call& launched, const Epilogue& epilogue) {
    const Arguments arguments = split.arguments(launched, tiling.gemm);
    epilogue.launch(0, grid, &arguments);
    split.add_parts(arguments, epilogue);
  };
  constexpr unsigned resident_threads = 512;  // with 128 registers each
  EpiloguePlan plan{
      .name = "tiled",
      .run = run,
      .header = "matmul/gpu/tiled_product.cuh",
      .bodies = {{function, arguments_type, tiling.threads(), static_cast<int>(resident_threads / tiling.threads())}},
      .width = width_dividing(gemm.n, packed_width(out))};
  split.add_to(plan, call, gemm);
  return plan;
}

std::optional<EpiloguePlan> plan_gated(const Call& call, const Savings& savings, int gates) {
  const gpu::Properties& device = gpu::properties(call.device());
  std::optional<Gemm> gemm = gemm_of(call);
  if (!gemm || gemm->k == 0 || !fits_arguments(*gemm) || device.compute_capability < 80) return {};
  if (call.outputs().size() > 1 && call.output().rank() != 2) return {};
  if (gemm->dtype == DType::f64 || (gemm->dtype == DType::f32 && !allow_tf32())) return {};
  if (std::optional<EpiloguePlan> plan = plan_pipelined(call, savings, gates)) return plan;
  gemm->n = gemm->n / gates * gate_places(gates);
  if (gates > 1 && !gemm->b.transposed) gemm->b.alignment = 1;  // its interleaved lines are not neighbours
  if (is_small(*gemm) && savings.launches == 0) return {};
  if (is_small(*gemm) && !is_narrow_and_deep(*gemm)) return plan_small(call, *gemm, gates);
  if (gates > 1 && !gemm->b.transposed) return {};
  const Tiling tiling(*gemm, device);
  const DType out = call.output().dtype();
  if (tiling.shared_bytes(out) > device.max_shared_bytes || !beats_library(tiling, out, savings)) return {};
  return plan_tiled(call, tiling, gates);
}

std::optional<EpiloguePlan> plan_on_gpu(const Call& call, const Savings& savings) {
  return plan_gated(call, savings, 1);
}

const bool has_gpu_plans =
    add_product_host(DeviceType::cuda, {.plan = plan_on_gpu, .plan_gated = plan_gated, .plan_holding = plan_holding});

}  // namespace
}  // namespace kiln::detail::product
