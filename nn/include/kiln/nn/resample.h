#pragma once

#include "kiln/nn/module.h"
#include "kiln/ops/resample.h"

namespace kiln::nn {

/// `interpolate` as a layer.
class Upsample : public Module {
 public:
  explicit Upsample(InterpolateOptions options) : options_(std::move(options)) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  InterpolateOptions options_;
};

/// `pixel_shuffle` as a layer.
class PixelShuffle : public Module {
 public:
  explicit PixelShuffle(int64_t upscale_factor) : factor_(upscale_factor) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t factor_;
};

/// `pixel_unshuffle` as a layer.
class PixelUnshuffle : public Module {
 public:
  explicit PixelUnshuffle(int64_t downscale_factor) : factor_(downscale_factor) {}
  Tensor operator()(const Tensor& x) const;
  std::string extra_repr() const override;

 private:
  int64_t factor_;
};

}  // namespace kiln::nn
