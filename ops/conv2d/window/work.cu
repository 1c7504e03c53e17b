// The work of a tiling. What cannot move in packs is copied element by element, which takes far longer.
#include "conv2d/window/window.h"
#include "kiln/detail/gpu.h"

namespace kiln::detail::conv::window {
namespace {

/// How many times the busiest multiprocessor fills up with blocks.
double turns_of(const Call& call, const Tiling& t, double blocks, int most_resident) {
  const auto room = static_cast<int>(gpu::properties(call.device()).max_shared_bytes) + 1024;
  return std::max(blocks / std::min(room / (t.shared_bytes + 1024), most_resident), 1.0);
}

}  // namespace

Work work_of(const Call& call, const CorrelationTiling& t) {
  const Layer layer = layer_of(call);
  const int pixels = warps * warp_tiles[t.warp_tile].pixels * side, channels = warp_tiles[t.warp_tile].channels * side;
  const double blocks = layer.busiest(t.blocks), turns = turns_of(call, t, blocks, pixels * channels > 4096 ? 3 : 4);
  const int taps = channels * t.taps.size;
  const double packs = times(t.window_pixels + taps, t.chunk.size, t.chunks.size);
  const double singles = times((t.in.is_packed ? 0 : t.window_pixels) + (t.weight.is_packed ? 0 : taps), t.in_channels);
  const double products = times(pixels, channels, padded(t.patch_packs(), 2), t.chunks.size);
  Work work = plain_work(layer, t.is_folded() ? "window folded" : layer.is_input_grad() ? "window dx" : "window");
  work.copied = blocks * singles;
  work.rounds = turns * t.chunks.size;
  work.products = blocks * products;
  work.loaded = blocks * packs;
  work.stored = times(blocks, pixels, channels, t.out.is_packed ? 1 : 2);
  work.chain = turns * (singles + 2 * packs + products / threads);
  return work;
}

Work work_of(const Call& call, const WeightGradTiling& t) {
  const Layer layer = layer_of(call);
  const double blocks = layer.busiest(t.blocks), turns = turns_of(call, t, blocks, 3);
  const int tiles = ceil_div(t.tiles, t.parts);
  const double packs = times(t.window_pixels, t.chunk.size) + times(t.tile_pixels, t.filter_packs.size);
  const double singles =
      times(!t.in.is_packed, t.window_pixels, std::min<int64_t>(t.chunk.size * layer.pack(), t.in_channels)) +
      times(!t.out.is_packed, t.tile_pixels, std::min(block_filters, t.out_channels));
  Work work = plain_work(layer, t.is_folded() ? "window folded" : "window");
  work.copied = blocks * tiles * singles;
  work.rounds = turns * tiles;
  work.products = times(blocks, tiles, t.tile_pixels, padded(t.strips, t.strip_warps), layer.element);
  work.loaded = blocks * tiles * packs;
  work.stored = layer.shared_out(times(t.parts, layer.weights()));
  work.chain = turns * tiles * (singles + 2 * packs);
  return work;
}

}  // namespace kiln::detail::conv::window
