#pragma once

#include <optional>
#include <string_view>

#include "kiln/tensor.h"

namespace kiln {

/// Where an encoding's sines and cosines go: in two halves, or in pairs, and which comes first.
enum class EncodingLayout : uint8_t { planar_sin_cos, planar_cos_sin, interleaved_sin_cos, interleaved_cos_sin };

/// The layout of this name, such as "planar_sin_cos".
EncodingLayout parse_encoding_layout(std::string_view name);
/// A layout's name.
std::string_view to_string(EncodingLayout layout);

/// Options of `positional_encoding`. The defaults give the timestep embedding of diffusion models;
/// `interleaved_sin_cos` with a shift of 0 gives the transformer's table.
struct PositionalEncodingOptions {
  EncodingLayout layout = EncodingLayout::planar_sin_cos;
  double scale = 1.0;
  double max_period = 10000.0;
  double downscale_freq_shift = 1.0;
  std::optional<DType> dtype = {};  ///< Of the result: by default f32, or f64 for f64 positions.
};

/// Maps integer or floating positions of any shape to that shape plus [dim]: with h = dim / 2, the sines and cosines
/// of scale * position * max_period^(-k / (h - downscale_freq_shift)) for k below h. An odd last column is 0.
Tensor positional_encoding(const Tensor& positions, int64_t dim, const PositionalEncodingOptions& options = {});

/// Options of `rotary_embedding`.
struct RotaryOptions {
  double base = 10000.0;
  bool interleaved = false;  ///< Whether a pair is two neighbours, and not one feature from each half.
};

/// Rotary position embedding, for queries and keys [..., length, size] of an even size: turns pair k of the features by
/// the angle position * base^(-2 k / size). The positions are by default 0, 1, ... along the length. Others broadcast
/// to [..., length].
Tensor rotary_embedding(const Tensor& input, const Tensor& positions = {}, const RotaryOptions& options = {});

}  // namespace kiln
