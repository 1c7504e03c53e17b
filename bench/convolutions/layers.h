#pragma once

#include <string>
#include <vector>

#include "conv2d/geometry.h"

namespace bench {

/// A transposed convolution has the geometry of the convolution whose input gradient it is.
struct Layer {
  std::string name;
  kiln::detail::conv::ConvGeometry geometry;
};

/// Layers of ordinary networks, at the sizes at which those are trained.
std::vector<Layer> ordinary_layers();
/// With sizes like theirs. A seed gives the same layers everywhere.
std::vector<Layer> random_layers(size_t count, unsigned seed);

}  // namespace bench
