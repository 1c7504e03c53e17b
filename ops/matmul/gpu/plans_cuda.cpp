// Which of kiln's own kernels runs a product that has an epilogue, and whether that is faster than cuBLASLt and a
// further launch.
#include <algorithm>
#include <cstdlib>

#include "kiln/detail/epilogue.h"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "matmul/gpu/operands.h"

namespace kiln::detail::product {
namespace {

int64_t tuned(const char* name, int64_t usual) {  // TUNING
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : usual;
}

constexpr const char* arguments_type = "product::Arguments";

std::string in_source(Loads loads) {
  constexpr const char* names[] = {"along_terms", "along_lines", "single"};
  return concat("product::Loads::", names[static_cast<int>(loads)]);
}

/// The largest power of two, up to `most`, that divides `count`.
int width_dividing(int64_t count, int64_t most) { return static_cast<int>(std::min(count & -count, most)); }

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

/// How tiled_product.cuh shares a product out.
struct Tiling {
  Gemm gemm;
  int64_t element_bytes, multiprocessors;
  int64_t rows, columns, depth, stages;  // of a tile, of a stage, and of the ring
  int64_t splits = 1, split_terms;

  Tiling(const Gemm& product, const gpu::Properties& device)
      : gemm(product),
        element_bytes(static_cast<int64_t>(size_of(gemm.dtype))),
        multiprocessors(device.multiprocessors),
        rows(covering(gemm.m, 16, tuned("KT_TOP", 64))),
        columns(covering(gemm.n, 16, tuned("KT_COLUMNS", 64))),
        depth(covering(gemm.k * element_bytes, 32, tuned("KT_DEPTH", 128)) / element_bytes),
        stages(tuned("KT_STAGES", 3)),
        split_terms(gemm.k) {
    // Taller tiles read b less often, and shorter ones spread a small c over the GPU.
    const int64_t wanted_blocks = tuned("KT_BLOCKS", 2) * multiprocessors;
    if (tiles() >= 4 * wanted_blocks && gemm.m > 64) rows = tuned("KT_ROWS", 128);
    const int64_t most_splits = gemm.k / (tuned("KT_SPLIT", 4) * depth);
    if (const int64_t wanted = std::min(wanted_blocks / tiles(), most_splits); wanted > 2) {
      split_terms = ceil_div(gemm.k, wanted * depth) * depth;
      splits = ceil_div(gemm.k, split_terms);
      stages = tuned("KT_SPLIT_STAGES", 4);
    } else if (tiles() < multiprocessors * tuned("KT_SPREAD", 1)) {
      rows = std::min<int64_t>(rows, 32);
    }
  }

  /// The least power of two between these that is `count` or more.
  static int64_t covering(int64_t count, int64_t least, int64_t most) {
    return least >= count || least >= most ? least : covering(count, 2 * least, most);
  }

  int64_t tiles() const { return ceil_div(gemm.m, rows) * ceil_div(gemm.n, columns); }
  int64_t steps() const { return ceil_div(split_terms, depth); }
  unsigned threads() const { return 32 * blocks_along(rows, 32) * blocks_along(columns, 32); }
  int64_t part_size(bool sums_rows) const {
    return 4 * (ceil_div(gemm.m * gemm.n, int64_t{4}) + (sums_rows ? ceil_div(gemm.m, int64_t{4}) : 0));
  }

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

// Both kernels move the same bytes, so the difference is in the arithmetic that those do not hide. The rates are for
// each multiprocessor and microsecond, in 16 bits; TF32 has half.
bool beats_library(const Tiling& tiling, DType out, const Savings& savings) {
  constexpr double bytes_rate = 25e3, own_rate = 1.2e6, library_rate = 4e6, launch_us = 2, step_us = 0.25;
  if (tuned("KT_ALWAYS", 0) != 0) return tuned("KT_ALWAYS", 0) > 0;
  const Gemm& g = tiling.gemm;
  const auto per_multiprocessor = [&](double amount) { return amount / static_cast<double>(tiling.multiprocessors); };
  const auto bytes = static_cast<double>((g.m + g.n) * g.k * tiling.element_bytes + g.m * g.n * size_of(out));
  const double moving = per_multiprocessor(bytes) / bytes_rate;
  const double operations = per_multiprocessor(static_cast<double>(g.m * g.n * g.k * tiling.element_bytes));
  const double own = std::max({moving, operations / own_rate, static_cast<double>(tiling.steps() - 4) * step_us});
  const double library = std::max(moving, operations / library_rate);
  return own < library + savings.launches * launch_us + per_multiprocessor(savings.bytes) / bytes_rate;
}

EpiloguePlan plan_tiled(const Call& call, const Tiling& tiling, int gates) {
  const Gemm& gemm = tiling.gemm;
  const DType out = call.output().dtype();
  const bool sums_rows = call.outputs().size() > 1, is_split = tiling.splits > 1;
  const std::string results =
      concat(type_in_source(out), ", ", sums_rows ? type_in_source(call.output(1).dtype()) : "void");
  const std::string function = concat("product::tiled::multiply", is_split ? "_part<" : "<", type_in_source(gemm.dtype),
                                      ", ", results, ", ", tiling.panel(tiling.rows, loads_of_a(gemm)), ", ",
                                      tiling.panel(tiling.columns, loads_of_b(gemm), gates), ", ", tiling.stages, '>');
  const int64_t part_size = tiling.part_size(sums_rows);
  const BlockGrid grid{static_cast<unsigned>(tiling.tiles()), static_cast<unsigned>(tiling.splits),
                       tiling.shared_bytes(out)};
  const auto run = [=](const Call& launched, const Epilogue& epilogue) {
    Arguments arguments = arguments_of(launched, tiling.gemm);
    arguments.splits = static_cast<int>(tiling.splits);
    arguments.split_terms = static_cast<int>(tiling.split_terms);
    arguments.parts = launched.scratch<float>();
    arguments.part_size = static_cast<int>(part_size);
    epilogue.launch(0, grid, &arguments);
    if (is_split) epilogue.launch(1, {blocks_along(part_size / 4, added_fours)}, &arguments);
  };
  const int resident_threads = static_cast<int>(tuned("KT_THREADS", 512));
  EpiloguePlan plan{.name = "tiled",
                    .run = run,
                    .header = "matmul/gpu/tiled_product.cuh",
                    .bodies = {{function, arguments_type, tiling.threads(),
                                std::max(1, resident_threads / static_cast<int>(tiling.threads()))}},
                    .width = width_dividing(gemm.n, packed_width(out))};
  if (is_split) {
    plan.bodies.push_back({"product::tiled::add_parts<" + results + '>', arguments_type, adding_lanes * added_fours});
    plan.scratch = tiling.splits * part_size * sizeof(float);
    plan.width = width_dividing(gemm.m * gemm.n, 4);
  }
  return plan;
}

std::optional<EpiloguePlan> plan_gated(const Call& call, const Savings& savings, int gates) {
  const gpu::Properties& device = gpu::properties(call.device());
  std::optional<Gemm> gemm = gemm_of(call);
  if (!gemm || gemm->k == 0 || !fits_arguments(*gemm) || device.compute_capability < 80) return {};
  if (call.outputs().size() > 1 && call.output().rank() != 2) return {};
  if (gemm->dtype == DType::f64 || (gemm->dtype == DType::f32 && !allow_tf32())) return {};
  gemm->n = gemm->n / gates * gate_places(gates);
  if (gates > 1 && !gemm->b.transposed) gemm->b.alignment = 1;  // its interleaved lines are not neighbours
  if (is_small(*gemm) && tuned("KT_SMALL", 1) != 0)
    return savings.launches > 0 ? std::optional(plan_small(call, *gemm, gates)) : std::nullopt;
  if (gates > 1 && !gemm->b.transposed) return {};
  const Tiling tiling(*gemm, device);
  const DType out = call.output().dtype();
  if (tiling.shared_bytes(out) > device.max_shared_bytes || !beats_library(tiling, out, savings)) return {};
  return plan_tiled(call, tiling, gates);
}

std::optional<EpiloguePlan> plan_on_gpu(const Call& call, const Savings& savings) {
  return plan_gated(call, savings, 1);
}

const bool has_gpu_plans = add_product_host(DeviceType::cuda, {.plan = plan_on_gpu, .plan_gated = plan_gated});

}  // namespace
}  // namespace kiln::detail::product
