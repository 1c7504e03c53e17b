// Which calls these kernels take, and how each is cut into tiles and chunks.
#include <optional>

#include "conv2d/common/add_parts.h"
#include "conv2d/common/tiles.h"
#include "conv2d/kernels.h"
#include "conv2d/window/window.h"
#include "kiln/kernel/cuda.cuh"
#include "view/greatest_offset.h"

namespace kiln::detail::conv {
namespace window {
namespace {

/// Offsets and coordinates are sums of a few such numbers, or products of a tile's size with a step, in 32 bits.
constexpr int64_t max_offset = 1 << 29, max_step = 1 << 12;

int pack_of(const Call& call) { return narrow(16 / size_of(call.output().dtype())); }

/// `channels` are those of one group, along `channel_dim`.
Steps steps_of(const Tensor& tensor, int64_t channels, int channel_dim = 1) {
  const auto pack = static_cast<int64_t>(16 / size_of(tensor.dtype()));
  const auto step = [&](int dim) { return tensor.size(dim) > 1 ? narrow(tensor.stride(dim)) : 0; };
  Steps steps{step(1 - channel_dim), step(channel_dim), step(2), step(3), 0};
  steps.is_packed = steps.channel == 1 && is_aligned(tensor, 16) && channels % pack == 0 && steps.outer % pack == 0 &&
                    steps.row % pack == 0 && steps.column % pack == 0;
  return steps;
}

TiledAxis tiled(const Axis<int>& axis, int most_positions, bool is_folded = false) {
  TiledAxis t{};
  t.in = axis.in;
  t.out = axis.out;
  t.stride = axis.stride;
  t.dilation = axis.dilation;
  t.filter_taps = axis.taps;
  t.phases = axis.spread;
  t.taps = is_folded ? 1 : ceil_div(axis.taps, axis.spread);
  t.shift = (axis.pad % axis.spread + axis.spread) % axis.spread;
  t.origin = (t.shift - axis.pad) / axis.spread;
  t.positions = (axis.out - t.shift + 2 * axis.spread - 2) / axis.spread;
  t.tile = even_piece(t.positions, most_positions);
  t.tiles = ceil_div(t.positions, t.tile.size);
  t.step = t.tile.size;

  const int reach = (t.taps.size - 1) * t.dilation;
  const int bands = std::min(t.stride, reach + 1), period = t.tile.size + reach / t.stride;
  t.has_band_for_each_tap = t.taps.size * t.tile.size <= bands * period;
  t.period = t.has_band_for_each_tap ? t.tile.size : period;
  t.slots = t.period.size * (t.has_band_for_each_tap ? t.taps.size : bands);
  return t;
}

/// The columns of a correlation whose sums are shifted: those of a filter of one tap, with a phase for each real one.
TiledAxis shifted(const Axis<int>& axis, int most_positions) {
  const int reach = (axis.taps - 1) * axis.dilation;
  TiledAxis t = tiled(axis, most_positions - reach, true);
  t.phases = axis.taps;
  t.positions += reach;
  t.slots = t.period = t.tile = t.step + reach;
  return t;
}

bool is_of_weight(const Call& call) { return pass_of(call) == ConvPass::weight_grad; }

/// Turning gives the block's 32 filters to the side that has the channels to fill them.
bool is_turned(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return is_of_weight(call) && g.stride_height * g.stride_width == 1 && g.out_per_group() <= block_filters / 2 &&
         g.in_per_group() >= 2 * g.out_per_group();
}

/// What slides over the tensor that the window is of.
Correlation<int> windowed(const Call& call) {
  Correlation<int> c = correlation_of<int>(call);
  if (!is_turned(call)) return c;
  std::swap(c.in_channels, c.out_channels);
  c.rows = c.rows.reversed();
  c.columns = c.columns.reversed();
  return c;
}

/// One block must have all the sums of a pixel, and its narrowest tile must be wider than the filter.
bool shifts_sums(const Call& call) {
  const Correlation<int> c = correlation_of<int>(call);
  const Axis<int>& columns = c.columns;
  return !is_of_weight(call) && c.rows.spread * columns.spread * columns.stride == 1 && columns.taps > 1 &&
         c.in_channels >= pack_of(call) && c.out_channels * columns.taps <= 2 * side &&
         (columns.taps - 1) * columns.dilation <= 2 * side && c.in_channels >= 2 * c.out_channels;
}

/// Each input is then copied once for every tap that covers it, which pays if it spares more than a sixth of the packs.
Fold fold_of(const Correlation<int>& c, int pack) {
  const int taps = ceil_div(c.columns.taps, c.columns.spread);
  const bool pays = c.in_channels < pack && 6 * ceil_div(taps * c.in_channels, pack) < 5 * taps;
  return {pays ? taps : 1, c.in_channels};
}

/// Tiles of up to `pixels` positions, as wide as costs least in empty positions and in pixels that are read twice.
Tiling tiling_of(const Call& call, int pixels) {
  const Correlation<int> c = windowed(call);
  const auto [x, weight, y] = operands_of(call);
  const bool is_reversed = pass_of(call) == ConvPass::input_grad || is_turned(call), shifts = shifts_sums(call);
  Tiling t{};
  t.groups = c.groups;
  t.batch = c.slices / c.groups;
  t.fold = fold_of(c, pack_of(call));
  t.in_channels = c.in_channels * t.fold.taps;
  t.out_channels = c.out_channels;
  t.in = steps_of(is_reversed ? y : x, c.in_channels);
  t.out = steps_of(is_reversed ? x : y, c.out_channels);
  int64_t least = INT64_MAX;
  const int narrowest = shifts ? (c.columns.taps - 1) * c.columns.dilation + 1 : 4;
  for (int width = pixels; width >= narrowest; width /= 2) {
    const TiledAxis columns = shifts ? shifted(c.columns, width) : tiled(c.columns, width, t.is_folded());
    const TiledAxis rows = tiled(c.rows, pixels / columns.tile.size);
    const int images = even_piece(t.batch, pixels / (columns.tile.size * rows.tile.size));
    const int tiles = ceil_div(t.batch, images) * rows.tiles.size * columns.tiles.size;
    const int64_t lines = int64_t{images} * rows.slots.size;
    const int64_t line = columns.slots.size + (t.in.column == 1 ? 8 : 0);  // a short line wastes part of its sectors
    const int64_t cost = tiles * (2 * pixels + lines * line);
    if (cost >= least) continue;
    least = cost;
    t.rows = rows;
    t.columns = columns;
    t.tile_images = images;
    t.tiles = tiles;
    t.window_pixels = narrow(std::min<int64_t>(lines * columns.slots.size, 1 << 20));
  }
  t.taps = t.rows.taps.size * t.columns.taps.size;
  return t;
}

void set_chunk(Tiling& t, int pack, int most_packs) {
  const int packs = ceil_div(t.in_channels, pack);
  t.chunk = even_piece(packs, most_packs);
  t.chunks = ceil_div(packs, t.chunk.size);
}

/// When a multiprocessor holds so many blocks. The system takes 1 KiB for each.
int shared_bytes_of_each(const Call& call, int blocks) {
  return narrow((gpu::properties(call.device()).max_shared_bytes + 1024) / blocks - 1024);
}

/// Channels-last pixels that are no whole packs, and phases of fewer channels than a pack.
bool stores_by_channel(const Call& call) {
  const Correlation<int> c = correlation_of<int>(call);
  const Steps out = steps_of(call.output(), c.out_channels);
  return !out.is_packed && ((out.channel == 1 && c.out_channels > 4) ||
                            (c.rows.spread * c.columns.spread > 1 && c.out_channels < pack_of(call)));
}

int phase_channels(const Call& call) {
  const bool takes_packs = !shifts_sums(call) && !stores_by_channel(call);
  return narrow(padded(correlation_of<int>(call).out_channels, takes_packs ? pack_of(call) : 1));
}

std::optional<CorrelationTiling> correlation_tiling(const Call& call, int warp_tile) {
  const int pack = pack_of(call);
  const int pixels = warps * warp_tiles[warp_tile].pixels * side, channels = warp_tiles[warp_tile].channels * side;
  CorrelationTiling t{};
  static_cast<Tiling&>(t) = tiling_of(call, pixels);
  t.warp_tile = warp_tile;
  t.shifts_sums = shifts_sums(call);
  t.out.is_packed = t.out.is_packed && !t.shifts_sums;
  t.stores_by_channel = stores_by_channel(call);
  t.phase_channels = phase_channels(call);
  t.channel_blocks = ceil_div(int64_t{t.phase_channels.size} * t.rows.phases.size * t.columns.phases.size, channels);
  if (int64_t{t.tiles} * t.groups * t.channel_blocks.size > INT32_MAX) return {};
  t.blocks = t.tiles * t.groups * t.channel_blocks.size;

  const Tensor& weight = call.input(1);
  const bool is_reversed = pass_of(call) == ConvPass::input_grad;
  t.weight = steps_of(weight, t.fold.channels.size, is_reversed ? 0 : 1);
  t.group_step = t.groups > 1 ? narrow(weight.size(0) / t.groups * weight.stride(0)) : 0;
  if (is_reversed) {
    t.first_tap = (t.rows.filter_taps - 1) * t.weight.row + (t.columns.filter_taps - 1) * t.weight.column;
    t.weight.row = -t.weight.row;
    t.weight.column = -t.weight.column;
  }

  // Chunks are as large as lets a multiprocessor hold its share of the blocks, or three of them. One of a single pack
  // would read half of each sector, so only the GPU's limit forces that.
  const int wanted_bytes = shared_bytes_of_each(call, std::min(ceil_div(t.blocks, cuda::multiprocessors(call)), 3));
  for (int most = 16; most >= 1; most /= 2) {
    set_chunk(t, pack, most);
    t.stage_packs = t.window_pixels * t.pitch() + channels * t.filter_pitch();
    const int packs = t.patch_packs() / 4 + 1 + std::min(t.chunks.size, 2) * t.stage_packs;
    t.shared_bytes = std::max(packs * 16, pixels * sum_pitch(channels) * 4);
    if (t.shared_bytes <= (most > 2 ? wanted_bytes : shared_bytes_of_each(call, 1))) return t;
  }
  return {};
}

/// The largest tile of a warp that the channels fill, and that leaves nearly two blocks for each multiprocessor. Large
/// filters take longer to copy than a window does, and so get tiles of many pixels and few channels. A folded
/// window is the slowest to copy.
std::optional<CorrelationTiling> correlation_tiling(const Call& call) {
  const Correlation<int> c = correlation_of<int>(call);
  const int channels = phase_channels(call) * (shifts_sums(call) ? c.columns.taps : c.rows.spread * c.columns.spread);
  const int taps = ceil_div(c.rows.taps, c.rows.spread) * ceil_div(c.columns.taps, c.columns.spread);
  const bool is_wide =
      fold_of(c, pack_of(call)).taps > 1 ? channels > 3 * side : channels % (4 * side) == 0 && taps <= 9;
  if (channels <= side) return correlation_tiling(call, 0);
  for (const int warp_tile : {is_wide ? 4 : 3, 2}) {
    const auto t = correlation_tiling(call, warp_tile);
    if (t && 10 * t->blocks >= (warp_tile == 2 ? 9 : 18) * cuda::multiprocessors(call)) return t;
  }
  return correlation_tiling(call, 1);
}

std::optional<WeightGradTiling> weight_grad_tiling(const Call& call) {
  const int pack = pack_of(call), strip_packs = side / pack, block_strips = warps * warp_strips;
  for (int pixels = 128; pixels >= 2 * side; pixels /= 2) {
    WeightGradTiling t{};
    static_cast<Tiling&>(t) = tiling_of(call, pixels);
    t.is_turned = is_turned(call);
    set_chunk(t, pack, std::clamp((block_strips * strip_packs - 1) / t.taps.size, 2, 16));
    const int strips = ceil_div(t.patch_packs() + 1, strip_packs);
    t.strips = even_piece(strips, block_strips);
    t.strip_warps = t.strips <= warp_strips ? 1 : t.strips <= 2 * warp_strips ? 2 : warps;
    t.tile_pixels = ceil_div(t.tile_images * t.rows.tile.size * t.columns.tile.size, side) * side;
    t.stage_packs = t.window_pixels * t.pitch() + 1 + t.tile_pixels * (block_filters / pack + 1) + t.tile_pixels / 4;
    const int sums = warps / t.strip_warps * t.strips * side * sum_pitch(block_filters);
    t.shared_bytes = std::max(2 * t.stage_packs * 16, sums * 4);
    if (t.shared_bytes > shared_bytes_of_each(call, pixels > 2 * side ? 2 : 1)) continue;
    const int resident = t.shared_bytes > shared_bytes_of_each(call, 3) ? 2 : 3;

    t.filter_blocks = ceil_div(t.out_channels, block_filters);
    t.strip_blocks = ceil_div(strips, t.strips);
    t.group_blocks = t.groups;
    t.filter_packs = block_filters / pack;
    const int blocks = t.filter_blocks.size * t.strip_blocks.size * t.chunks.size * t.groups;
    t.parts = ceil_div(t.tiles, ceil_div(t.tiles, std::max(resident * cuda::multiprocessors(call) / blocks, 1)));
    t.blocks = blocks * t.parts;
    return t;
  }
  return {};
}

bool accepts(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const auto fits = [](const Tensor& tensor) {
    return tensor.numel() > 0 && tensor.numel() < max_offset && greatest_offset(tensor) < max_offset;
  };
  const bool has_instruction = size_of(x.dtype()) == 2 || (x.dtype() == DType::f32 && allow_tf32());
  const bool has_phases = pass_of(call) == ConvPass::input_grad && g.stride_height * g.stride_width > 1;
  const bool is_small = std::max({g.stride_height * g.stride_width, g.filter_taps(), g.dilation_height,
                                  g.dilation_width, g.pad_top, g.pad_left}) <= max_step;
  if (!has_instruction || !is_small || !fits(x) || !fits(weight) || !fits(y)) return false;
  if (has_phases && g.dilation_height * g.dilation_width > 1) return false;
  if (call.has_input(2) && !call.input(2).is_contiguous()) return false;
  return is_compiled(call.device()) &&
         (is_of_weight(call) ? weight_grad_tiling(call).has_value() : correlation_tiling(call).has_value());
}

size_t scratch(const Call& call) {
  return is_of_weight(call) ? bytes_with_bias(call, weight_grad_tiling(call)->parts) : 0;
}

void run(const Call& call) {
  is_of_weight(call) ? launch(call, *weight_grad_tiling(call)) : launch(call, *correlation_tiling(call));
}

}  // namespace
}  // namespace window

Work window_work(const Call& call) {
  return window::is_of_weight(call) ? work_of(call, *window::weight_grad_tiling(call))
                                    : work_of(call, *window::correlation_tiling(call));
}

std::optional<EpiloguePlan> plan_window_epilogue(const Call& call) {
  if (!window::accepts(call) || (window::is_turned(call) && call.outputs().size() > 1)) return {};
  return window::is_of_weight(call) ? plan(call, *window::weight_grad_tiling(call))
                                    : plan(call, *window::correlation_tiling(call));
}

Kernel window_conv() {
  return {.name = "window",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = window::accepts,
          .scratch = window::scratch,
          .run = window::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
