// Which calls tiles.cu takes, how each is cut into tiles, and how much work that is.
#include "conv2d/depthwise/tiles.h"
#include "conv2d/estimate/work.h"
#include "conv2d/kernels.h"
#include "kiln/detail/gpu.h"
#include "view/greatest_offset.h"

namespace kiln::detail::conv {
namespace depthwise_tiles {
namespace {

/// Into even tiles of up to `most` outputs, or else of one `unit` for each phase.
TiledAxis tiled(const Axis<int>& axis, int most, int unit) {
  TiledAxis t{};
  static_cast<Axis<int>&>(t) = axis;
  unit *= t.spread;
  t.tile = even_piece(ceil_div(t.out, unit), most / unit) * unit;
  t.tiles = ceil_div(t.out, t.tile);
  t.shift = (t.spread - t.pad % t.spread) % t.spread;
  t.first_input = -(t.pad + t.shift) / t.spread;
  t.tile_step = t.tile * t.stride / t.spread;
  t.window = ceil_div((t.tile - 1) * t.stride + (t.taps - 1) * t.dilation + t.shift, t.spread) + 1;
  t.strands = t.dilation > 1 ? t.taps : std::min(t.stride, t.taps);
  t.strand_step = t.dilation > 1 ? t.taps : t.stride * t.spread;
  return t;
}

/// Tiles of about so many runs, in the shape that copies least.
Tiling tiling_of(const Call& call, int runs) {
  const Correlation<int> c = correlation_of<int>(call);
  Tiling best{};
  double least = HUGE_VAL;
  for (int across = runs; across >= 1; across /= 2) {
    Tiling t{{}, tiled(c.columns, across * run, run), c.slices / c.groups, c.groups, 1, 0, 0, 0, 1};
    t.rows = tiled(c.rows, runs * run / t.columns.tile, 1);
    t.images = even_piece(t.batch, runs / t.runs_in_tile());
    t.blocks = t.tiles = ceil_div(t.batch, t.images) * t.rows.tiles * t.columns.tiles;
    constexpr int line_overhead = 4;  // a short line wastes part of its sectors
    const int64_t lines = int64_t{t.images} * (t.rows.window + t.rows.tile);
    const double cost = times(t.tiles, t.window_places() + lines * line_overhead + 2 * runs * run);
    if (cost < least) std::tie(best, least) = std::pair(t, cost);
  }
  if (pass_of(call) == ConvPass::weight_grad) {
    best.pieces = best.rows.taps * best.columns.strands * ceil_div(best.columns.taps, run * best.columns.strand_step);
    best.shares = std::max(warps / best.pieces, 1);
  }
  return best;
}

int resident_blocks(const Call& call, const Tiling& t) {
  const size_t room = gpu::properties(call.device()).max_shared_bytes + 1024;  // the system takes 1 KiB for each
  return narrow(std::min<int64_t>(narrow<int64_t>(room / (t.shared_bytes() + 1024)), most_resident));
}

/// A warp takes two runs, unless their window is large or that leaves multiprocessors idle.
Tiling tiling_of(const Call& call) {
  const int multiprocessors = gpu::properties(call.device()).multiprocessors;
  Tiling t = tiling_of(call, 2 * warps);
  if (t.rows.stride > 1 || resident_blocks(call, t) < 2 || int64_t{t.tiles} * t.slabs() < multiprocessors)
    t = tiling_of(call, warps);
  if (pass_of(call) == ConvPass::weight_grad)
    t.blocks = even_piece(t.tiles, resident_blocks(call, t) * multiprocessors / t.slabs());
  return t;
}

/// A lane finds each run.
bool fits_a_block(const Call& call, const Tiling& t) {
  return t.runs_in_tile() <= lanes && resident_blocks(call, t) > 0;
}

bool accepts(const Call& call) {
  // Offsets and places are sums of a few such numbers, in 32 bits.
  constexpr int64_t max_offset = 1 << 29, max_reach = 1 << 11, max_stride = 16, max_channels = 1 << 20;
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const auto is_small = [&](const Tensor& tensor) {
    return tensor.numel() > 0 && std::max(tensor.numel(), greatest_offset(tensor)) < max_offset;
  };
  const auto suits_axis = [&](int64_t taps, int64_t stride, int64_t dilation, int64_t pad) {
    return stride <= max_stride && std::max(taps * dilation, pad) < max_reach &&
           (stride == 1 || dilation == 1 || pass_of(call) != ConvPass::input_grad);
  };
  return g.groups == g.in_channels && g.groups == g.out_channels && g.groups < max_channels &&
         x.dtype() != DType::f64 && is_small(x) && is_small(weight) && is_small(y) &&
         suits_axis(g.filter_height, g.stride_height, g.dilation_height, g.pad_top) &&
         suits_axis(g.filter_width, g.stride_width, g.dilation_width, g.pad_left) &&
         (!call.has_input(2) || call.input(2).is_contiguous()) && fits_a_block(call, tiling_of(call));
}

size_t scratch(const Call& call) {
  return pass_of(call) == ConvPass::weight_grad ? tiling_of(call).blocks * call.output().numel() * sizeof(float) : 0;
}

}  // namespace
}  // namespace depthwise_tiles

Work depthwise_tiles_work(const Call& call) {
  using namespace depthwise_tiles;
  const Layer layer = layer_of(call);
  const Tiling t = tiling_of(call);
  const double blocks = layer.busiest(int64_t{t.blocks} * t.slabs()), turns = times(ceil_div(t.tiles, t.blocks));
  const double runs = times(blocks, turns, t.runs_in_tile()), taps = times(layer.filter_taps());
  const double waves = std::max(blocks / resident_blocks(call, t), 1.0);
  Work work = plain_work(layer, "depthwise tiles");
  work.copied = blocks * taps;
  work.rounds = runs * times(t.rows.taps, t.columns.strands) / t.rows.spread;
  work.products = runs * taps / times(t.rows.spread, t.columns.spread);
  work.loaded = times(blocks, turns, t.window_places());
  work.stored = runs;
  work.chain = waves / blocks * (work.loaded + work.products);
  return work;
}

Kernel depthwise_tiles_conv() {
  return {.name = "depthwise_tiles",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = depthwise_tiles::accepts,
          .scratch = depthwise_tiles::scratch,
          .run = [](const Call& call) { depthwise_tiles::launch(call, depthwise_tiles::tiling_of(call)); },
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
