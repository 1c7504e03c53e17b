#include "tiles.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kiln/detail/gpu.h"
#include "kiln/kernel/layout.h"
#include "layout.h"

namespace kiln::detail {
namespace {

using Work = Region::Step::Kind;

// A GPU's times are in cycles, and its rates for one multiprocessor, which changes less from card to card than the
// whole does. They were measured on an H100.
constexpr double cycles_per_second = 1.75e9;
constexpr double launch_cycles = 3000;
constexpr double memory_bytes_per_cycle = 10, lone_bytes_per_cycle = 32;  // with all at work, and with few
constexpr double cached_instructions = 6000;  // longer code is slow to fetch, and to compile
constexpr int registers_of_multiprocessor = 1 << 16;

/// The instructions of one thread, and the 128-byte reads and writes of shared memory of one warp, for a tile.
struct Effort {
  double instructions = 0, shared = 0, matrix = 0;
};

/// For one element.
double instructions_for(const Region::Step& step) {
  return step.kind == Work::dropout ? 60 : step.node.is_costly ? 11 : 2;
}

Effort effort_of(const Region& region, const ChipLayout& layout) {
  Effort effort;
  const int strips = layout.shape.strips;
  const auto multiply = [&](DType dtype, int terms, int own_strips, int packs, int held = 0) {
    const double rounds = static_cast<double>(ceil_div(terms * static_cast<int>(size_of(dtype)), 32));
    const int fragments = own_strips + (packs + 1) / 2 - held;
    effort.shared += rounds * 4 * fragments;
    effort.matrix += rounds * own_strips * packs;
    effort.instructions += rounds * (own_strips * packs + fragments * (dtype == DType::f32 ? 4 : 1));
  };
  for (size_t i = 0; i < region.steps.size(); ++i) {
    const Region::Step& step = region.steps[i];
    const int width = std::max(step.width, step.kind == Work::reduce ? step.span : 0);
    const double elements = (step.has_rows ? 2 * strips : 1) * (width == 1 ? 1 : 2 * layout.packs(width));
    effort.instructions += step.kind == Work::outer ? 0 : elements * instructions_for(step);
    effort.instructions += step.kind == Work::reduce ? 100 * strips : 0;  // shuffles and a division, mostly waiting
    effort.shared += (layout.steps[i].buffer ? elements / 4 * static_cast<double>(size_of(step.node.dtype)) : 0);
    if (step.kind == Work::product)
      multiply(region.operand(step, 0).node.dtype, region.operand(step, 0).width, strips, layout.packs(width),
               layout.steps[i].is_from_registers ? strips : 0);
    if (step.kind == Work::outer)
      multiply(step.node.dtype, layout.shape.rows(), layout.totals[step.index].strips, layout.totals[step.index].packs);
  }
  return effort;
}

/// A warp alone would wait for each instruction and barrier, and many would keep the multiprocessor's parts busy. The
/// time lies between the larger of the two and their sum. The factors are fitted to a dozen networks in many shapes.
double cycles_of(const Region& region, const ChipLayout& layout, int64_t blocks, int multiprocessors) {
  const BlockShape& shape = layout.shape;
  const Effort effort = effort_of(region, layout);
  const double warps = shape.warps() * static_cast<double>(ceil_div(blocks, multiprocessors));
  const double waiting = 3 * effort.instructions + 150 * layout.phases + 600;
  // Two blocks on a multiprocessor are seldom in the same phase, and so use its parts better.
  const double busy = (blocks > multiprocessors ? 0.82 : 0.94) * warps *
                      (0.3 * effort.instructions + 0.6 * effort.shared + 0.6 * effort.matrix);
  const double tiles = static_cast<double>(ceil_div(region.rows, blocks * shape.rows())) * std::hypot(waiting, busy) *
                       std::max(1.0, effort.instructions / cached_instructions);
  double weights = 0, parts = 0;
  for (const Region::Weight& weight : region.weights)
    weights += static_cast<double>(size_of(weight.dtype)) * weight.rows * weight.columns;
  for (const Region::Total& total : region.totals) parts += 4.0 * total.lines * total.width;
  const double rate =
      std::min(memory_bytes_per_cycle * multiprocessors, lone_bytes_per_cycle * static_cast<double>(blocks));
  return launch_cycles * (region.totals.empty() ? 1 : 2) + (weights + parts) / lone_bytes_per_cycle +
         2 * parts * static_cast<double>(blocks) / (memory_bytes_per_cycle * multiprocessors) +
         std::hypot(tiles, region.bytes_moved() / rate);
}

/// The bytes that the products would move if each were a call, with the functors after it as its epilogue.
double bytes_of_products(const Region& region) {
  double bytes = 0;
  for (const Region::Step& step : region.steps) {
    if (step.kind == Work::product || step.kind == Work::outer)
      bytes += static_cast<double>(region.rows * (region.operand(step, 0).width + step.width) *
                                   size_of(region.operand(step, 0).node.dtype));
  }
  return bytes;
}

/// Each product would be a launch. So would the first reduction after one, with a trip through memory. Half of the
/// functors' work would hide behind those trips.
double cycles_as_calls(const Region& region, int multiprocessors) {
  double launches = 0, bytes = 0, instructions = 0;
  bool has_reduced = false;
  for (const Region::Step& step : region.steps) {
    const bool reduces = step.kind == Work::reduce || (step.kind == Work::total && step.width == 1);
    if (step.kind == Work::product || step.kind == Work::check) launches += 1.2;
    if (step.kind == Work::outer || (reduces && !has_reduced)) launches += 1;
    if (reduces && !has_reduced) bytes += 3.0 * sizeof(float) * step.span;
    if (step.kind == Work::functor || step.kind == Work::dropout) instructions += instructions_for(step) * step.width;
    has_reduced = step.kind != Work::product && (has_reduced || reduces);
  }
  if (launches < 2) return 0;  // an epilogue does as much
  const double rows = static_cast<double>(region.rows) / multiprocessors;
  return launches * launch_cycles +
         (bytes_of_products(region) / multiprocessors + bytes * rows) / memory_bytes_per_cycle +
         instructions * rows / 128;
}

/// To 2, 3, 4, 6, 8, 12 and so on. The kernel that adds up the parts depends on their number, and a batch's size may
/// change at every call.
int64_t rounded_up(int64_t count) {
  const auto unit = static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(count) / 2, 1));
  return ceil_div(count, unit) * unit;
}

double choose_block_shape(Region& region, const gpu::Properties& card) {
  double least = std::numeric_limits<double>::infinity();
  for (const int strips : {1, 2}) {
    for (const int down : {1, 2, 4, 8}) {
      for (const int across : {1, 2, 4, 8, 16}) {
        BlockShape shape{strips, down, across};
        if (shape.warps() < 4 || shape.warps() > 16) continue;
        const int64_t tiles = ceil_div(region.rows, shape.rows()), at_once = card.multiprocessors;
        const ChipLayout layouts[] = {{region, shape, false}, {region, shape, true}};
        for (; shape.resident * shape.warps() <= 32; ++shape.resident) {
          const int64_t blocks = std::min(region.totals.empty() ? tiles : rounded_up(tiles), shape.resident * at_once);
          const ChipLayout& layout = layouts[blocks < tiles ? 1 : 0];
          constexpr size_t reserved = 1024;  // of shared memory, by the driver for each block
          if ((layout.shared_bytes + reserved) * shape.resident > card.max_shared_bytes + reserved) break;
          // The compiler saves about a quarter of the estimated registers, by spilling them or finding values again.
          const double pressure =
              layout.registers / std::min(255.0, registers_of_multiprocessor / (32.0 * shape.warps() * shape.resident));
          if (pressure > 1.3) break;
          const double cycles =
              cycles_of(region, layout, blocks, card.multiprocessors) * std::max(1.0, 0.85 + 0.15 * pressure);
          if (cycles >= least) continue;
          least = cycles;
          shape.unroll = region.steps.size() > 100 ? 2 : layout.loops ? 8 : 4;  // long code is slow to compile
          std::tie(region.shape, region.blocks, region.tile_rows) = std::tuple(shape, blocks, shape.rows());
          region.shared_bytes = layout.shared_bytes;
        }
      }
    }
  }
  // A region must win by enough to be worth compiling, and by more than the guess may be off. Norms put it off most.
  constexpr double least_gain = 2000;
  const auto is_long_reduction = [](const Region::Step& step) { return step.kind == Work::reduce && step.span > 32; };
  const double doubt =
      std::min(1.1 + 0.05 * static_cast<double>(std::ranges::count_if(region.steps, is_long_reduction)), 1.5);
  return (cycles_as_calls(region, card.multiprocessors) - doubt * least - least_gain) / cycles_per_second;
}

// A CPU gains only what would not have stayed in its cache anyway.
constexpr double cpu_cache_bytes = 4 << 20, cpu_bytes_per_second = 2e10;

double choose_cpu_tiles(Region& region) {
  constexpr int64_t tile_bytes = 1 << 20, most_tasks = 64, strip = 48;  // a strip is whole tiles of a product
  int64_t row_bytes = 0;
  for (const Region::Step& step : region.steps)
    row_bytes += step.kind == Work::product ? 2 * sizeof(float) * step.width : 0;
  region.tile_rows = std::clamp<int64_t>(tile_bytes / std::max<int64_t>(row_bytes, 1) / strip, 2, 8) * strip;
  constexpr int64_t rows_of_task = 256;  // at least, since each leaves a part as large as the weights
  region.blocks = std::min(most_tasks, ceil_div(region.rows, std::max(region.tile_rows, rows_of_task)));
  return (bytes_of_products(region) - 2 * region.bytes_moved() - cpu_cache_bytes) / cpu_bytes_per_second;
}

}  // namespace

std::optional<RegionLimits> region_limits(Device device, int64_t rows) {
  constexpr int64_t fewest_rows = 8, for_values = 32 << 10;
  constexpr RegionLimits of_cpu = {1 << 20, 1 << 18};  // what leaves room for a tile in the second cache
  if (device.is_cpu()) return rows >= 1024 ? std::optional(of_cpu) : std::nullopt;
  const gpu::Properties& card = gpu::properties(device);
  if (rows < fewest_rows || card.compute_capability < 80 || !rtc::why_unavailable().empty()) return {};
  return RegionLimits{static_cast<int64_t>(card.max_shared_bytes) - for_values, registers_of_multiprocessor * 9 / 16};
}

double choose_tiles(Region& region) {
  return region.device.is_cuda() ? choose_block_shape(region, gpu::properties(region.device))
                                 : choose_cpu_tiles(region);
}

}  // namespace kiln::detail
