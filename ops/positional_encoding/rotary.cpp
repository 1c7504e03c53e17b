#include <cmath>

#include "elementwise/widened.h"
#include "kiln/detail/expands_to.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln {

Tensor rotary_embedding(const Tensor& input, const Tensor& positions, const RotaryOptions& options) {
  constexpr std::string_view name = "rotary_embedding";
  require_in(name, input.rank() >= 2 && input.size(-1) > 0 && input.size(-1) % 2 == 0,
             "input must be [..., length, size] with a positive, even size, but is ", input.shape());
  require_in(name, is_floating(input.dtype()), "needs a floating dtype but got ", input.dtype());
  require_in(name, std::isfinite(options.base) && options.base > 0, "base must be positive but is ", options.base);
  const Tensor places = positions.defined() ? positions : arange(input.size(-2), {DType::i64, input.device()});
  const Shape rows = input.shape().slice(0, input.rank() - 1);
  require_in(name, detail::expands_to(places.shape(), rows), "positions is ", places.shape(), " but must broadcast to ",
             rows);

  const Tensor x = widened(input);
  const int64_t size = x.size(-1);
  const PositionalEncodingOptions table{.layout = EncodingLayout::planar_cos_sin,
                                        .max_period = options.base,
                                        .downscale_freq_shift = 0,
                                        .dtype = x.dtype()};
  const TensorList waves = chunk(positional_encoding(places, size, table), 2, -1);
  const TensorList pair = options.interleaved ? unbind(unflatten(x, -1, {size / 2, 2}), -1) : chunk(x, 2, -1);
  const Tensor &cosine = waves[0], &sine = waves[1];
  const TensorList turned = {pair[0] * cosine - pair[1] * sine, pair[0] * sine + pair[1] * cosine};
  return (options.interleaved ? stack(turned, -1).flatten(-2) : cat(turned, -1)).to(input.dtype());
}

}  // namespace kiln
