#include "kiln/nn/resample.h"

#include "layers/layer_tools.h"

namespace kiln::nn {

Tensor Upsample::operator()(const Tensor& x) const { return run_as(*this, interpolate, x, options_); }

std::string Upsample::extra_repr() const {
  constexpr const char* modes[] = {"nearest", "linear", "bilinear", "trilinear"};
  return detail::concat("mode=", modes[static_cast<int>(options_.mode)], detail::option("size", options_.size, {}),
                        detail::option("scale_factor", options_.scale_factor, {}),
                        detail::option("align_corners", options_.align_corners, false));
}

Tensor PixelShuffle::operator()(const Tensor& x) const { return run_as(*this, pixel_shuffle, x, factor_); }

std::string PixelShuffle::extra_repr() const { return detail::concat("upscale_factor=", factor_); }

Tensor PixelUnshuffle::operator()(const Tensor& x) const { return run_as(*this, pixel_unshuffle, x, factor_); }

std::string PixelUnshuffle::extra_repr() const { return detail::concat("downscale_factor=", factor_); }

}  // namespace kiln::nn
