// The host's side of holding_product.cuh: its tiles, when it runs, and its launch.
#include <algorithm>
#include <cmath>

#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "matmul/gpu/pipelined.h"

namespace kiln::detail::product {
namespace {

constexpr int resident_groups = 4;  // on a multiprocessor, with 128 registers for each thread

/// One way to share a product out.
struct HeldTiles {
  Holding block;
  int64_t count;
  int at_once;  // on a multiprocessor
  int stages;

  size_t shared_bytes() const {
    return Holding::front_bytes + std::max(stages * block.stage_bytes(), block.held_bytes());
  }
};

int64_t steps_of(const Gemm& gemm) { return ceil_div(gemm.k, int64_t{Pipeline::depth}); }

/// A cluster takes longer to start, which only a long product makes up for.
std::vector<HeldTiles> tilings_of(const Gemm& gemm, int64_t unit, const gpu::Properties& device) {
  constexpr int64_t reserved_bytes = 1024;  // by the driver, for each block
  constexpr int most_columns = 512;
  std::vector<HeldTiles> all;
  for (const auto& [down, across] : {std::pair{2, 2}, {2, 1}, {1, 4}, {1, 3}, {1, 2}}) {
    for (const int group_columns : {32, 64, 96, 128, 160, 192}) {
      const Holding block{down, across, group_columns, !gemm.b.transposed, steps_of(gemm) > 6 ? 2 : 1};
      if (group_columns % block.box_columns() != 0 || block.columns() > most_columns) continue;
      if (block.columns() < gemm.n && block.columns() % unit != 0) continue;
      const int64_t count = ceil_div(gemm.m, int64_t{block.blocks} * block.rows()) * block.blocks *
                            ceil_div(gemm.n, int64_t{block.columns()});
      const int at_once = count > device.multiprocessors ? resident_groups / (down * across) : 1;
      const int64_t room = (static_cast<int64_t>(device.max_shared_bytes) + reserved_bytes) / at_once - reserved_bytes -
                           Holding::front_bytes;
      const int64_t stages = std::min({room / block.stage_bytes(), steps_of(gemm), int64_t{Pipeline::most_stages}});
      if (stages >= std::min<int64_t>(steps_of(gemm), 2) && block.held_bytes() <= room)
        all.push_back({block, count, at_once, static_cast<int>(stages)});
    }
  }
  return all;
}

/// In microseconds, fitted to an H100 as those of pipelined_cuda.cpp are. A step waits for the matrix units or for the
/// L2 cache. The epilogue then takes longer where blocks are few or have few threads.
double held_time(const Gemm& gemm, const HeldTiles& tiles, const HeldWork& work, double multiprocessors) {
  constexpr double launch = 3, step_rate = 41e3, cache_rate = 45e3, with_two_stages = 1.2;
  constexpr double saved_launch = 1.5, memory_rate = 3e6, epilogue_share = 0.86;
  const Holding& block = tiles.block;
  const double loaded = (block.rows() + static_cast<double>(block.columns()) / block.blocks) * Pipeline::line_bytes;
  const double step = std::max(block.rows() * block.columns() / step_rate, loaded / cache_rate);
  const double rounds = std::ceil(static_cast<double>(tiles.count) / multiprocessors);
  const double idling =
      rounds * multiprocessors / static_cast<double>(tiles.count) *
      std::pow(static_cast<double>(resident_groups) / (block.down * block.across * tiles.at_once), 0.25);
  return launch + rounds * static_cast<double>(steps_of(gemm)) * step * (tiles.stages == 2 ? with_two_stages : 1) +
         std::max(work.microseconds - saved_launch - work.bytes / memory_rate, 0.0) * epilogue_share * idling;
}

void launch(const Call& call, const Gemm& gemm, const HeldTiles& tiles, const Epilogue& epilogue) {
  constexpr unsigned band = 8;
  const Holding& block = tiles.block;
  const Arguments p = arguments_of(call, gemm);
  const auto [rows, columns] = block.b_along_lines ? std::pair(gemm.k, gemm.n) : std::pair(gemm.n, gemm.k);
  const PipelinedArguments given{
      tensor_map(p.a.first, gemm.m, gemm.k, gemm.a.leading, block.rows()),
      tensor_map(p.b.first, rows, columns, gemm.b.leading, block.box_columns() / block.blocks),
      p,
      tiles.stages,
      band,
      false};
  epilogue.launch(0, {static_cast<unsigned>(tiles.count), 1, tiles.shared_bytes()}, &given);
}

}  // namespace

std::optional<EpiloguePlan> plan_holding(const Call& call, const HeldWork& work) {
  const std::optional<Gemm> gemm = gemm_of(call);
  if (!gemm || call.outputs().size() > 1 || gemm->a.transposed || !can_pipeline(call, *gemm, 1)) return {};
  const gpu::Properties& device = gpu::properties(call.device());
  const std::vector<HeldTiles> all = tilings_of(*gemm, work.columns, device);
  if (all.empty()) return {};
  const auto time_of = [&](const HeldTiles& tiles) { return held_time(*gemm, tiles, work, device.multiprocessors); };
  const HeldTiles best = std::ranges::min(all, {}, time_of);
  // The separate launches find much in the cache. A very large output that needs no memory is worth a little time.
  const double apart = library_time(*gemm, {}, device.multiprocessors) + 0.88 * work.microseconds;
  if (time_of(best) >= apart * (work.bytes > 64e6 ? 1.15 : 1)) return {};

  const Holding& block = best.block;
  const std::string function =
      concat("product::holding::multiply<", type_in_source(gemm->dtype), ", product::Holding{", block.down, ", ",
             block.across, ", ", block.group_columns, ", ", block.b_along_lines, ", ", block.blocks, "}>");
  return EpiloguePlan{.name = "holding",
                      .run = [best, own = *gemm](const Call& launched,
                                                 const Epilogue& epilogue) { launch(launched, own, best, epilogue); },
                      .header = "matmul/gpu/holding_product.cuh",
                      .bodies = {{function, "product::PipelinedArguments", static_cast<unsigned>(block.threads()),
                                  best.at_once, block.blocks}},
                      .held_tiles = best.count};
}

}  // namespace kiln::detail::product
