#pragma once

#include <array>

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/transposing_dropout.h"
#include "random/distributions.h"

namespace kiln::detail {

struct TransposingDropoutAttrs {
  DropoutAttrs dropout;
  bool to_channels_last;
  bool applies_relu;
};

/// Drops a square of 4 channels by 4 pixels of [images, channels, pixels], and so turns it in registers. The pixels of
/// one channel share a counter. Neighbouring indices take 4 squares along the pixels and then run along the channels,
/// so a warp moves whole sectors in either layout.
template <class T>
struct DropSquare {
  static constexpr int side = transposing_dropout_side, together = 4;
  using Square = std::array<std::array<T, side>, side>;  // [channel][pixel]

  /// Which way an operand holds aligned runs of `side` neighbours.
  enum class Runs : uint8_t { none, channels, pixels };

  template <class Element>
  struct Operand {
    TensorView<Element, 3> view;
    Runs runs = Runs::none;

    Operand() = default;
    explicit Operand(const Tensor& tensor) : view(tensor) {
      if (!is_aligned(tensor, side * sizeof(T)) || view.stride(0) % side != 0) return;
      if (view.stride(1) == 1 && view.stride(2) % side == 0) runs = Runs::channels;
      if (view.stride(2) == 1 && view.stride(1) % side == 0) runs = Runs::pixels;
    }
  };

  Operand<const T> x, y;
  Operand<T> out;
  const int64_t* base;
  TransposingDropoutAttrs attrs;
  Drop<T> drop;
  int64_t channel_squares, strips, count;

  explicit DropSquare(const Call& call)
      : x(call.input(0)),
        y(call.has_input(2) ? Operand<const T>(call.input(2)) : Operand<const T>()),
        out(call.output()),
        base(call.in<int64_t>(1)),
        attrs(call.attrs<TransposingDropoutAttrs>()),
        drop(attrs.dropout.p),
        channel_squares(x.view.size(1) / side),
        strips(ceil_div(x.view.size(2), side * together)),
        count(x.view.size(0) * strips * channel_squares * together) {}

  KILN_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t strip = index / together / channel_squares, image = strip / strips;
    const int64_t channel = index / together % channel_squares * side;
    const int64_t pixel = (strip % strips * together + index % together) * side;
    if (pixel >= x.view.size(2)) return;
    Square values = load(x, image, channel, pixel);
    const Square outputs = y.view.defined() ? load(y, image, channel, pixel) : Square{};
    const Philox philox(attrs.dropout.state, base);
    for (int c = 0; c < side; ++c) {
      const int64_t position = (image * x.view.size(1) + channel + c) * x.view.size(2) + pixel;
      const Philox::Bits bits = philox(static_cast<uint64_t>(position) / side);
      for (int p = 0; p < side; ++p) {
        T& value = values[c][p];
        if (attrs.applies_relu && convert<Compute<T>>(value) < 0) value = T{};
        const bool is_cleared = y.view.defined() && convert<Compute<T>>(outputs[c][p]) <= 0;
        value = is_cleared ? T{} : convert<T>(drop(value, bits.word[p]));
      }
    }
    store(values, image, channel, pixel);
  }

 private:
  using Run = std::array<T, side>;

  KILN_HOST_DEVICE static Square turned(const Square& square) {
    Square result;
    for (int i = 0; i < side * side; ++i) result[i / side][i % side] = square[i % side][i / side];
    return result;
  }

  KILN_HOST_DEVICE static Run load_run(const T* from) {
#ifdef __CUDA_ARCH__
    return bit_cast<Run>(cuda::load<side>(from));
#else
    return {from[0], from[1], from[2], from[3]};
#endif
  }

  KILN_HOST_DEVICE static void store_run(T* to, const Run& run) {
#ifdef __CUDA_ARCH__
    cuda::store(to, bit_cast<cuda::Pack<T, side>>(run));
#else
    std::ranges::copy(run, to);
#endif
  }

  KILN_HOST_DEVICE static Square load(const Operand<const T>& from, int64_t image, int64_t channel, int64_t pixel) {
    Square square;
    if (from.runs == Runs::channels) {
      for (int p = 0; p < side; ++p) square[p] = load_run(&from.view(image, channel, pixel + p));
      return turned(square);
    }
    if (from.runs == Runs::pixels) {
      for (int c = 0; c < side; ++c) square[c] = load_run(&from.view(image, channel + c, pixel));
      return square;
    }
    for (int c = 0; c < side; ++c) {
      for (int p = 0; p < side; ++p) square[c][p] = from.view(image, channel + c, pixel + p);
    }
    return square;
  }

  KILN_HOST_DEVICE void store(const Square& square, int64_t image, int64_t channel, int64_t pixel) const {
    if (out.runs == Runs::channels) {
      const Square by_pixel = turned(square);
      for (int p = 0; p < side; ++p) store_run(&out.view(image, channel, pixel + p), by_pixel[p]);
    } else if (out.runs == Runs::pixels) {
      for (int c = 0; c < side; ++c) store_run(&out.view(image, channel + c, pixel), square[c]);
    } else {
      for (int c = 0; c < side; ++c) {
        for (int p = 0; p < side; ++p) out.view(image, channel + c, pixel + p) = square[c][p];
      }
    }
  }
};

}  // namespace kiln::detail
