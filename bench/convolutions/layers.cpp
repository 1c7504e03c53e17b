#include "convolutions/layers.h"

#include <random>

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
    {256, 32, 64, 128, 3}, {256, 4, 512, 512, 3}, {128, 32, 160, 160, 3}, {128, 8, 640, 640, 3}, {128, 32, 16, 160, 3},
    {32, 28, 512, 128, 1}, {32, 7, 512, 2048, 1}, {32, 28, 128, 256, 3, 2},
    // Detectors, and their heads
    {8, 320, 3, 32, 6, 2}, {8, 160, 32, 64, 3, 2}, {8, 80, 48, 48, 3}, {8, 40, 96, 96, 3}, {8, 40, 192, 384, 3, 2},
    {8, 20, 384, 255, 1}, {2, 100, 256, 256, 3}, {4, 50, 256, 36, 3}, {16, 19, 512, 24, 3}, {8, 64, 64, 17, 1},
    // Mobile networks
    {64, 56, 16, 72, 1}, {64, 28, 120, 40, 1}, {64, 14, 112, 672, 1}, {32, 112, 32, 32, 3, 1, 1, 32},
    {64, 28, 72, 72, 5, 2, 1, 72}, {64, 14, 480, 480, 3, 1, 1, 480}, {64, 7, 960, 960, 5, 1, 1, 960},
    {64, 28, 58, 58, 3, 1, 1, 58}, {32, 28, 240, 60, 1, 1, 1, 3}, {32, 14, 208, 208, 3, 1, 1, 13},
    {16, 32, 128, 128, 13, 1, 1, 128}, {64, 16, 256, 256, 9, 1, 1, 256},
    // Branches, and dense blocks
    {32, 35, 48, 64, 5}, {32, 35, 64, 96, 3}, {32, 28, 16, 32, 5}, {32, 28, 128, 32, 3}, {32, 14, 416, 128, 1},
    {32, 54, 16, 64, 3},
    // Generators of images
    {4, 128, 128, 128, 3}, {8, 32, 4, 320, 3}, {8, 32, 320, 4, 3}, {8, 8, 1280, 640, 3}, {4, 256, 64, 3, 7},
    {4, 32, 256, 512, 4, 2}, {64, 4, 512, 1, 4, 4},
    // Boards, spectrograms and scans
    {256, 9, 17, 128, 3}, {128, 19, 96, 96, 3}, {512, 8, 64, 64, 3}, {16, 80, 1, 64, 3}, {16, 40, 144, 144, 3, 2},
    {2, 512, 1, 24, 3}, {2, 256, 24, 48, 3}, {32, 64, 13, 32, 3},
};

const std::vector<Sizes> transposed_images = {
    {64, 32, 32, 3, 4, 2}, {64, 16, 64, 32, 4, 2}, {64, 8, 256, 128, 4, 2}, {64, 4, 512, 256, 4, 2},
    {128, 14, 64, 1, 4, 2}, {128, 7, 32, 16, 3, 2}, {128, 14, 16, 1, 3, 2}, {8, 64, 128, 64, 2, 2},
    {8, 64, 128, 64, 3, 2}, {16, 32, 56, 3, 9, 3}, {4, 128, 64, 32, 2, 2}, {8, 16, 512, 256, 2, 2},
    {16, 16, 256, 256, 4, 2}, {4, 64, 256, 128, 3, 2}, {64, 8, 96, 48, 5, 2}, {8, 32, 21, 21, 16, 8},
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
    {8, 3199, 512, 512, 3, 2}, {16, 800, 256, 1024, 9}, {8, 8192, 16, 64, 41, 4, 1, 4}, {8, 2048, 128, 128, 7, 1, 3},
    {8, 8192, 32, 1, 7}, {16, 800, 64, 64, 33, 2, 1, 64}, {8, 500, 768, 768, 31, 1, 1, 16}, {128, 256, 22, 40, 25},
    {64, 2500, 12, 64, 17}, {128, 200, 128, 128, 3},
    // Clouds of points
    {32, 1024, 3, 64, 1}, {32, 1024, 128, 1024, 1},
};

const std::vector<Sizes> transposed_sequences = {
    {16, 1024, 64, 32, 4, 2}, {16, 64, 256, 128, 16, 8}, {8, 2000, 256, 1, 16, 8}, {8, 500, 192, 96, 8, 4},
};
// clang-format on

class RandomSizes {
 public:
  explicit RandomSizes(unsigned seed) : engine_(seed) {}

  int64_t pick(std::initializer_list<int64_t> choices) { return choices.begin()[engine_() % choices.size()]; }

  Sizes next(bool is_image) {
    Sizes s{pick({1, 2, 4, 8, 16, 16, 32, 32, 32, 64, 64, 128, 128, 256}),
            is_image ? pick({4, 7, 8, 8, 12, 14, 16, 16, 20, 24, 28, 32, 32, 48, 56, 64, 64, 96, 112, 128, 224})
                     : pick({64, 100, 128, 256, 400, 512, 1000, 2048, 4096, 16000}),
            channels(),
            0,
            is_image ? pick({1, 1, 2, 3, 3, 3, 3, 3, 3, 4, 5, 7}) : pick({1, 2, 3, 3, 3, 4, 5, 7, 9, 11, 15}),
            pick({1, 1, 1, 2})};
    s.out = pick({s.in, s.in, s.in, 2 * s.in, 2 * s.in, 4 * s.in, s.in / 2, channels(), channels()});
    vary_kind(s, is_image);
    if (is_image && s.filter % 2 == 0) s.stride = std::max<int64_t>(s.stride, 2);
    if (s.stride == 1 && (s.filter == 3 || s.filter == 5)) s.dilation = pick({1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 6});
    return s;
  }

 private:
  int64_t channels() {
    return pick(
        {8, 16, 24, 32, 32, 40, 48, 64, 64, 64, 80, 96, 96, 128, 128, 128, 160, 192, 256, 256, 320, 384, 512, 768});
  }

  /// Makes some into first layers, last layers, depthwise filters or groups.
  void vary_kind(Sizes& s, bool is_image) {
    const auto percent = engine_() % 100;
    if (percent < 12) {
      s.in = pick({1, 1, 2, 3, 3, 3, 4, 6, 10});
      s.filter = is_image ? pick({3, 3, 4, 5, 7, 8}) : pick({3, 7, 10, 15, 31, 64});
      s.stride = s.filter > 3 ? pick({1, 2, 2, 4}) : s.stride;
    } else if (percent < 17) {
      s.out = pick({1, 2, 3, 4, 10, 19});
    } else if (percent < 29) {
      s.groups = s.out = s.in;
      s.filter = is_image ? pick({3, 3, 3, 5, 7}) : pick({3, 4, 7, 15, 31});
    } else if (percent < 37) {
      s.groups = pick({2, 4, 8, 16, 32});
    }
  }

  std::mt19937 engine_;
};

/// Neither trifling nor huge.
bool is_ordinary(const kiln::detail::conv::ConvGeometry& g) {
  const int64_t outputs = g.batch * g.out_channels * g.out_pixels();
  const int64_t elements = g.batch * g.in_channels * g.in_pixels() + outputs;
  return g.in_channels % g.groups == 0 && g.out_channels % g.groups == 0 && g.in_width >= g.filter_width &&
         g.patch_size() <= 8192 && g.out_channels <= 2048 && elements >= 200'000 && elements <= 30'000'000 &&
         outputs * g.patch_size() <= 20'000'000'000;
}

}  // namespace

std::vector<Layer> random_layers(size_t count, unsigned seed) {
  RandomSizes random(seed);
  std::vector<Layer> layers;
  while (layers.size() < count) {
    const bool is_image = random.pick({0, 1, 1, 1}) == 1;
    Layer drawn = layer(is_image ? "2d" : "1d", random.next(is_image), is_image, false);
    if (is_ordinary(drawn.geometry)) layers.push_back(std::move(drawn));
  }
  return layers;
}

std::vector<Layer> ordinary_layers() {
  std::vector<Layer> layers;
  layers.reserve(256);
  for (const Sizes& sizes : sequences) layers.push_back(layer("1d", sizes, false, false));
  for (const Sizes& sizes : transposed_sequences) layers.push_back(layer("1dT", sizes, false, true));
  for (const Sizes& sizes : transposed_images) layers.push_back(layer("2dT", sizes, true, true));
  for (const Sizes& sizes : images) layers.push_back(layer("2d", sizes, true, false));
  return layers;
}

}  // namespace bench
