// A copy is cut into tiles over two of its dimensions: the output's innermost one, and one `across` it.
#include "copy/cpu_tiles.h"

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {
namespace {

struct Tile {
  std::byte* to;
  const std::byte* from;
  int64_t length, lines;  // along dimension 0, and across it
};

template <class Body>
void for_each_tile(const ElementwiseLoop& loop, int across, int64_t length, int64_t lines, const Body& body) {
  const auto bytes = static_cast<int64_t>(size_of(loop.out.dtype));
  int64_t steps[max_rank], counts[max_rank], tiles = 1;
  for (int dim = 0; dim < loop.rank; ++dim) {
    steps[dim] = std::min(loop.sizes[dim], dim == 0 ? length : dim == across ? lines : 1);
    counts[dim] = ceil_div(loop.sizes[dim], steps[dim]);
    tiles *= counts[dim];
  }
  parallel_for(tiles, grain_for(steps[0] * steps[across]), [&](int64_t begin, int64_t end) {
    int64_t place[max_rank] = {};
    for (int64_t dim = 0, rest = begin; rest > 0; rest /= counts[dim++]) place[dim] = rest % counts[dim] * steps[dim];
    for (int64_t i = begin; i < end; ++i) {
      Tile tile{static_cast<std::byte*>(loop.out.data), static_cast<const std::byte*>(loop.in[0].data),
                std::min(length, loop.sizes[0] - place[0]), std::min(lines, loop.sizes[across] - place[across])};
      for (int dim = 0; dim < loop.rank; ++dim) {
        tile.to += place[dim] * loop.out.strides[dim] * bytes;
        tile.from += place[dim] * loop.in[0].strides[dim] * bytes;
      }
      body(tile);
      for (int dim = 0; dim < loop.rank && (place[dim] += steps[dim]) >= loop.sizes[dim]; ++dim) place[dim] = 0;
    }
  });
}

/// In pieces that `copy_row` moves itself. For a few kilobytes, memmove takes an instruction that is slow on some
/// processors unless both rows are aligned alike.
void copy_long_row(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t piece = 512;
  for (int64_t at = 0; at < bytes; at += piece) copy_row(to + at, from + at, std::min(piece, bytes - at));
}

constexpr int64_t tile_side = 64;

/// A tile is read into a buffer first, because rows a power of two apart would push each other out of the cache.
template <class Bits>
void transpose_tile(const Tile& tile, int64_t to_stride, int64_t from_stride) {
  constexpr int64_t bytes = sizeof(Bits);
  alignas(64) std::byte buffer[tile_side][tile_side * bytes];
  const auto [to, from, length, lines] = tile;
  for (int64_t i = 0; i < length; ++i) copy_row(buffer[i], from + i * from_stride * bytes, lines * bytes);
  if (bytes == 4) return transpose_words(to, to_stride, buffer, tile_side, length, lines);
  for (int64_t line = 0; line < lines; ++line) {
    for (int64_t i = 0; i < length; ++i)
      std::memcpy(to + (line * to_stride + i) * bytes, &buffer[i][line * bytes], bytes);
  }
}

}  // namespace

bool copy_by_tiles(const ElementwiseLoop& loop) {
  const LoopArray &out = loop.out, &in = loop.in[0];
  if (loop.rank < 2 || in.data == nullptr || in.dtype != out.dtype || out.strides[0] != 1) return false;
  const auto bytes = static_cast<int64_t>(size_of(out.dtype));
  if (in.strides[0] == 1) {
    constexpr int64_t area = 8192;
    for_each_tile(loop, 1, area, ceil_div(area, loop.sizes[0]), [&](const Tile tile) {
      const int64_t to_step = out.strides[1] * bytes, from_step = in.strides[1] * bytes, size = tile.length * bytes;
      for (int64_t i = 0; i < tile.lines; ++i) copy_long_row(tile.to + i * to_step, tile.from + i * from_step, size);
    });
    return true;
  }
  const auto across = static_cast<int>(std::find(in.strides, in.strides + loop.rank, 1) - in.strides);
  if (across == loop.rank || std::min(loop.sizes[0], loop.sizes[across]) < 4) return false;
  const auto transpose = with_bits(out.dtype, []<class Bits>() { return &transpose_tile<Bits>; });
  for_each_tile(loop, across, tile_side, tile_side,
                [&](const Tile tile) { transpose(tile, out.strides[across], in.strides[0]); });
  return true;
}

}  // namespace kiln::detail
