#include "convolutions/layers.h"

#include "kiln/kernel/require.h"

namespace bench {
namespace {

using kiln::detail::concat;

/// `size` is the side of the input image, or the length of the input sequence.
struct Sizes {
  int64_t batch, size, in, out, filter, stride = 1, dilation = 1, groups = 1;
};

/// The padding keeps the size, apart from the stride. A filter no wider than its stride has none.
Layer layer(const char* kind, const Sizes& s, bool is_image, bool is_transposed) {
  const int64_t reach = (s.filter - 1) * s.dilation + 1;
  const int64_t pad = s.filter <= s.stride ? 0 : (reach - s.stride + 1) / 2;
  const int64_t large = is_transposed ? s.size * s.stride : s.size, small = (large + 2 * pad - reach) / s.stride + 1;
  const auto down = [&](int64_t size) { return is_image ? size : 1; };
  std::string name = concat(kind, ' ', s.in, "->", s.out, " k", s.filter);
  if (s.stride > 1) name += concat(" s", s.stride);
  if (s.dilation > 1) name += concat(" d", s.dilation);
  if (s.groups > 1) name += concat(" g", s.groups);
  return {concat(name, ' ', s.batch, 'x', s.size),
          {s.batch, is_transposed ? s.out : s.in, is_transposed ? s.in : s.out, s.groups, down(large), large,
           down(s.filter), s.filter, down(small), small, down(s.stride), s.stride, down(s.dilation), s.dilation,
           is_image ? pad : 0, pad}};
}

// clang-format off
const std::vector<Sizes> images = {
    // A U-Net
    {128, 32, 1, 32, 3}, {128, 32, 32, 32, 3}, {128, 16, 32, 64, 3}, {128, 16, 64, 64, 3}, {128, 8, 64, 128, 3},
    {128, 8, 128, 128, 3}, {128, 16, 192, 64, 3}, {128, 32, 96, 32, 3}, {128, 32, 32, 1, 3}, {128, 32, 96, 32, 1},
    {128, 32, 32, 32, 1}, {128, 16, 192, 64, 1},
    // The encoders of autoencoders, and the critics of adversarial networks
    {64, 64, 3, 32, 4, 2}, {64, 32, 32, 64, 4, 2}, {64, 16, 64, 128, 4, 2}, {64, 8, 128, 256, 4, 2},
    {128, 28, 1, 16, 3, 2}, {128, 14, 16, 32, 3, 2}, {8, 256, 6, 64, 4, 2},
    // Patches
    {128, 32, 3, 192, 4, 4}, {128, 32, 3, 64, 2, 2}, {128, 16, 64, 128, 2, 2}, {32, 224, 3, 96, 4, 4},
    {32, 224, 3, 384, 16, 16}, {64, 112, 3, 96, 4, 4},
    // First layers, and small classifiers
    {32, 224, 3, 64, 7, 2}, {32, 224, 3, 32, 3, 2}, {256, 32, 3, 64, 3}, {32, 224, 3, 64, 11, 4}, {128, 28, 1, 6, 5},
    {128, 14, 6, 16, 5}, {128, 28, 1, 32, 5}, {128, 14, 32, 64, 5}, {64, 14, 10, 20, 5}, {128, 32, 16, 16, 3},
    {128, 32, 16, 32, 3, 2}, {128, 32, 16, 32, 1, 2}, {128, 26, 1, 32, 3}, {128, 24, 32, 64, 3},
    {32, 128, 1, 144, 3, 2}, {32, 128, 1, 256, 3, 2},
    // An agent that sees a screen
    {64, 84, 4, 32, 8, 4}, {64, 20, 32, 64, 4, 2}, {64, 9, 64, 64, 3},
    // Restoration and segmentation
    {16, 96, 3, 64, 9}, {16, 96, 64, 3, 3}, {16, 96, 64, 12, 3}, {16, 48, 64, 64, 3}, {4, 256, 16, 16, 3},
    {8, 128, 8, 8, 3}, {8, 128, 64, 2, 1}, {8, 64, 256, 21, 1}, {8, 64, 64, 64, 3, 1, 2}, {8, 64, 32, 32, 3, 1, 8},
    {8, 33, 256, 256, 3, 1, 12}, {64, 32, 48, 12, 3}, {1, 128, 64, 64, 3},
    // Groups, and depthwise filters
    {32, 56, 128, 128, 3, 1, 1, 32}, {32, 14, 512, 512, 3, 1, 1, 32}, {32, 28, 96, 192, 3, 1, 1, 2},
    {32, 56, 96, 96, 3, 1, 1, 96}, {32, 56, 144, 144, 3, 2, 1, 144}, {32, 28, 240, 240, 5, 1, 1, 240},
    {128, 16, 64, 64, 7, 1, 1, 64}, {32, 14, 384, 384, 7, 1, 1, 384}, {32, 56, 24, 144, 1},
    {32, 27, 96, 256, 5, 1, 1, 2}, {64, 16, 128, 128, 3, 1, 1, 4}, {32, 28, 256, 256, 3, 1, 1, 32},
    {32, 28, 128, 128, 3, 2, 1, 8}, {64, 32, 64, 64, 3, 1, 1, 16}, {32, 56, 96, 96, 7, 1, 1, 96},
    {64, 14, 672, 672, 5, 2, 1, 672},
    // Plain stacks, and wide layers on few pixels
    {128, 8, 256, 256, 3}, {64, 32, 128, 128, 3}, {32, 13, 384, 256, 3}, {16, 64, 128, 256, 3, 2}, {16, 16, 320, 320, 3},
    {128, 8, 160, 320, 3, 2}, {64, 64, 3, 16, 3, 2}, {32, 32, 2, 32, 5, 2},
    // Residual networks
    {32, 56, 64, 64, 3}, {32, 56, 64, 128, 3, 2}, {32, 28, 128, 128, 3}, {32, 14, 256, 256, 3}, {32, 7, 512, 512, 3},
    {32, 14, 256, 512, 3, 2}, {32, 56, 64, 256, 1}, {32, 14, 1024, 256, 1}, {32, 56, 256, 512, 1, 2},
    {256, 32, 64, 128, 3}, {256, 4, 512, 512, 3},
};

const std::vector<Sizes> transposed_images = {
    {64, 32, 32, 3, 4, 2}, {64, 16, 64, 32, 4, 2}, {64, 8, 256, 128, 4, 2}, {64, 4, 512, 256, 4, 2},
    {128, 14, 64, 1, 4, 2}, {128, 7, 32, 16, 3, 2}, {128, 14, 16, 1, 3, 2}, {8, 64, 128, 64, 2, 2},
    {8, 64, 128, 64, 3, 2}, {16, 32, 56, 3, 9, 3},
};

const std::vector<Sizes> sequences = {
    // Dilated stacks
    {16, 2048, 32, 64, 2, 1, 1}, {16, 2048, 32, 64, 2, 1, 16}, {16, 2048, 32, 64, 2, 1, 256},
    {32, 1024, 64, 64, 3, 1, 4}, {32, 1024, 64, 128, 3, 1, 64}, {32, 512, 128, 128, 3, 1, 8},
    {64, 784, 25, 25, 7, 1, 8}, {8, 4096, 32, 32, 11, 1, 5}, {16, 2048, 64, 32, 1},
    // Audio, sensors and text
    {32, 8000, 1, 32, 80, 16}, {8, 16000, 1, 512, 10, 5}, {64, 1024, 1, 16, 7}, {64, 128, 9, 64, 5},
    {64, 1000, 12, 32, 15, 2}, {16, 1000, 80, 384, 3}, {16, 1000, 384, 384, 3, 2}, {64, 64, 300, 100, 5},
    {32, 256, 256, 256, 31, 1, 1, 256}, {16, 512, 144, 144, 15, 1, 1, 144}, {16, 16000, 1, 64, 251, 8},
    {32, 200, 256, 512, 5, 2}, {16, 500, 256, 256, 7, 1, 1, 4}, {16, 1024, 512, 512, 4, 1, 1, 512},
    {4, 4000, 512, 512, 3, 1, 32, 512}, {64, 50, 64, 64, 5, 1, 1, 64},
};

const std::vector<Sizes> transposed_sequences = {{16, 1024, 64, 32, 4, 2}, {16, 64, 256, 128, 16, 8}};
// clang-format on

}  // namespace

std::vector<Layer> ordinary_layers() {
  std::vector<Layer> layers;
  layers.reserve(128);
  for (const Sizes& sizes : sequences) layers.push_back(layer("1d", sizes, false, false));
  for (const Sizes& sizes : transposed_sequences) layers.push_back(layer("1dT", sizes, false, true));
  for (const Sizes& sizes : transposed_images) layers.push_back(layer("2dT", sizes, true, true));
  for (const Sizes& sizes : images) layers.push_back(layer("2d", sizes, true, false));
  return layers;
}

}  // namespace bench
