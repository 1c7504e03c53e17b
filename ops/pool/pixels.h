#pragma once

#include <array>

#include "pool/geometry.h"

/// The ops of max pooling for any window and any strides, on every device. Each is a functor that writes some channels
/// of one pixel of the output, `Pack` at a time. With `Pack` above 1, a CPU needs channels that are neighbours in
/// memory. A GPU gathers others, since a pack then still shares the search for its windows.
namespace kiln::detail {

struct Pixel {
  int64_t image;
  int row, column;
};

/// Packed tensors must have offsets below 2^31. On a GPU, arithmetic on wider ones would take longer than the memory.
template <int Pack>
using PixelIndex = std::conditional_t<(Pack > 1), uint32_t, int64_t>;

/// Whether the tensor holds its channels in aligned packs of `pack` neighbours.
inline bool has_channel_packs(const Tensor& tensor, int pack) {
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const int64_t size = tensor.shape()[dim], stride = tensor.strides()[dim];
    const bool fits = dim == tensor.rank() - 3 ? stride == 1 && size % pack == 0 : size == 1 || stride % pack == 0;
    if (!fits) return false;
  }
  return is_aligned(tensor, 16);
}

/// Reads and writes the channels of [N, C, H, W] or [C, H, W], with any strides.
template <class T, int Pack>
class PixelPacks {
  using Index = PixelIndex<Pack>;

 public:
  explicit PixelPacks(const Tensor& tensor)
      : data_(tensor.data<T>()),
        image_(static_cast<Index>(tensor.rank() == 4 ? tensor.strides()[0] : 0)),
        channel_(static_cast<Index>(tensor.strides()[-3])),
        row_(static_cast<Index>(tensor.strides()[-2])),
        column_(static_cast<Index>(tensor.strides()[-1])),
        is_packed_(Pack == 1 || has_channel_packs(tensor, Pack)) {}

  template <class As>
  KILN_HOST_DEVICE std::array<As, Pack> load(Pixel pixel, int64_t channel) const {
#ifdef __CUDA_ARCH__
    cuda::Pack<T, Pack> stored;
    if (Pack == 1 || is_packed_) {
      stored = cuda::load<Pack>(at(pixel, channel));
    } else {
      for (int i = 0; i < Pack; ++i) stored[i] = *at(pixel, channel + i);
    }
#else
    const T* stored = at(pixel, channel);
#endif
    std::array<As, Pack> values;
    for (int i = 0; i < Pack; ++i) values[i] = convert<As>(stored[i]);
    return values;
  }

  template <class From>
  KILN_HOST_DEVICE void store(Pixel pixel, int64_t channel, const std::array<From, Pack>& values) const {
#ifdef __CUDA_ARCH__
    const auto stored = cuda::convert_pack<T>(bit_cast<cuda::Pack<From, Pack>>(values));
    if (Pack == 1 || is_packed_) {
      cuda::store(at(pixel, channel), stored);
    } else {
      for (int i = 0; i < Pack; ++i) *at(pixel, channel + i) = stored[i];
    }
#else
    T* stored = at(pixel, channel);
    for (int i = 0; i < Pack; ++i) stored[i] = convert<T>(values[i]);
#endif
  }

 private:
  KILN_HOST_DEVICE T* at(Pixel pixel, int64_t channel) const {
    return data_ + (static_cast<Index>(pixel.image) * image_ + pixel.row * row_ + pixel.column * column_ +
                    static_cast<Index>(channel) * channel_);
  }

  T* data_;
  Index image_, channel_, row_, column_;
  bool is_packed_;
};

/// Calls `body(i)` for each element of a pack, in vector instructions on a CPU.
template <int Pack, class Body>
KILN_HOST_DEVICE void for_pack(const Body& body) {
#ifndef __CUDACC__
#pragma omp simd
#endif
  for (int i = 0; i < Pack; ++i) body(i);
}

/// `condition ? a : b`. On a CPU it uses a mask, because a branch on which tap wins is often mispredicted.
template <class T>
KILN_HOST_DEVICE T choose(bool condition, T a, T b) {
#ifdef __CUDA_ARCH__
  return condition ? a : b;
#else
  using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  const Bits mask = -static_cast<Bits>(condition);
  return bit_cast<T>((bit_cast<Bits>(a) & mask) | (bit_cast<Bits>(b) & ~mask));
#endif
}

template <class T, class Position, int Pack>
struct PoolOperands {
  PoolAxis rows, columns;
  PixelPacks<T, Pack> in, out;
  PixelPacks<Position, Pack> positions;

  explicit PoolOperands(const Call& call)
      : rows(call.attrs<PoolAttrs>().rows),
        columns(call.attrs<PoolAttrs>().columns),
        in(call.input(0)),
        out(call.output()),
        positions(call.outputs().size() == 2 ? call.output(1) : call.input(1)) {}
};

template <class T, class Position, int Pack>
struct FindMaxima {
  PoolOperands<T, Position, Pack> operands;

  explicit FindMaxima(const Call& call) : operands(call) {}

  KILN_HOST_DEVICE void operator()(Pixel window, int64_t first_channel, int64_t channels) const {
    const auto& [rows, columns, in, out, positions] = operands;
    const Span down = rows.taps(window.row), across = columns.taps(window.column);
    for (int64_t channel = first_channel; channel < first_channel + channels; channel += Pack) {
      std::array<Compute<T>, Pack> best;
      std::array<int, Pack> winner;
      const int first_tap = down.begin * columns.size + across.begin;
      for_pack<Pack>([&](int i) { best[i] = -math::infinity<Compute<T>>(), winner[i] = first_tap; });
      for (int y = down.begin; y < down.end; ++y) {
        for (int x = across.begin; x < across.end; ++x) {
          const Pixel source{window.image, rows.input_at(window.row, y), columns.input_at(window.column, x)};
          const auto values = in.template load<Compute<T>>(source, channel);
          const int tap = y * columns.size + x;
          for_pack<Pack>([&](int i) {
            const bool wins = beats(values[i], best[i]);
            best[i] = choose(wins, values[i], best[i]);
            winner[i] = choose(wins, tap, winner[i]);
          });
        }
      }
      out.store(window, channel, best);
      positions.store(window, channel, winner);
    }
  }
};

/// An input pixel gathers from the windows that it won, so windows that overlap need no atomics.
template <class T, class Position, int Pack>
struct GatherGradient {
  PoolOperands<T, Position, Pack> operands;

  explicit GatherGradient(const Call& call) : operands(call) {}

  KILN_HOST_DEVICE void operator()(Pixel pixel, int64_t first_channel, int64_t channels) const {
    const auto& [rows, columns, in, out, positions] = operands;
    const Span down = rows.windows_over(pixel.row), across = columns.windows_over(pixel.column);
    for (int64_t channel = first_channel; channel < first_channel + channels; channel += Pack) {
      std::array<Compute<T>, Pack> totals = {};
      for (int row = down.begin; row < down.end; ++row) {
        for (int column = across.begin; column < across.end; ++column) {
          const int y = rows.tap_at(row, pixel.row), x = columns.tap_at(column, pixel.column);
          if (y < 0 || x < 0) continue;
          const int tap = y * columns.size + x;
          const auto winner = positions.template load<int>({pixel.image, row, column}, channel);
          const auto grad = in.template load<Compute<T>>({pixel.image, row, column}, channel);
          for_pack<Pack>([&](int i) { totals[i] += choose(winner[i] == tap, grad[i], Compute<T>{0}); });
        }
      }
      out.store(pixel, channel, totals);
    }
  }
};

/// Where the windows tile the image, each writes all of its taps, and so is read only once. It runs over the windows.
template <class T, class Position, int Pack>
struct ScatterGradient {
  PoolOperands<T, Position, Pack> operands;

  explicit ScatterGradient(const Call& call) : operands(call) {}

  KILN_HOST_DEVICE void operator()(Pixel window, int64_t first_channel, int64_t channels) const {
    const auto& [rows, columns, in, out, positions] = operands;
    for (int64_t channel = first_channel; channel < first_channel + channels; channel += Pack) {
      const auto winner = positions.template load<int>(window, channel);
      const auto grad = in.template load<Compute<T>>(window, channel);
      for (int y = 0; y < rows.size; ++y) {
        for (int x = 0; x < columns.size; ++x) {
          const int tap = y * columns.size + x;
          std::array<Compute<T>, Pack> shares;
          for_pack<Pack>([&](int i) { shares[i] = choose(winner[i] == tap, grad[i], Compute<T>{0}); });
          out.store({window.image, rows.input_at(window.row, y), columns.input_at(window.column, x)}, channel, shares);
        }
      }
    }
  }
};

template <class T, class Position, int Pack>
struct PickWinners {
  static_assert(Pack == 1, "each channel reads another pixel");
  PoolOperands<T, Position, Pack> operands;

  explicit PickWinners(const Call& call) : operands(call) {}

  KILN_HOST_DEVICE void operator()(Pixel window, int64_t first_channel, int64_t channels) const {
    const auto& [rows, columns, in, out, positions] = operands;
    for (int64_t channel = first_channel; channel < first_channel + channels; ++channel) {
      const int tap = positions.template load<int>(window, channel)[0];
      const Pixel source{window.image, rows.input_at(window.row, tap / columns.size),
                         columns.input_at(window.column, tap % columns.size)};
      // A dilated window can miss the image altogether.
      const bool inside = rows.contains(source.row) && columns.contains(source.column);
      out.store(window, channel, inside ? in.template load<T>(source, channel) : std::array<T, 1>{});
    }
  }
};

}  // namespace kiln::detail
