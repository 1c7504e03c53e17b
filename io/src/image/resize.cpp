// Scaling with a triangular filter, which widens as the picture shrinks. A row of the result first averages the rows
// under it, in whole vectors, and then the columns of that average.
#include <algorithm>
#include <cmath>
#include <vector>

#include "codecs.h"
#include "kiln/kernel/philox.h"
#include "src/file_errors.h"

namespace kiln::io {
namespace {

/// Along one axis: each output is a weighted sum of `taps` inputs, from its `first` on.
struct AxisFilter {
  int64_t taps;
  std::vector<int64_t> first;
  std::vector<float> weights;

  /// For `count` outputs, from number `skipped` on, where `inputs` pixels become `outputs`.
  AxisFilter(int64_t inputs, int64_t outputs, int64_t skipped, int64_t count) {
    const double scale = static_cast<double>(inputs) / static_cast<double>(outputs), reach = std::max(scale, 1.0);
    taps = std::min(inputs, static_cast<int64_t>(std::ceil(2 * reach)));
    for (int64_t i = skipped; i < skipped + count; ++i) {
      const double centre = (static_cast<double>(i) + 0.5) * scale - 0.5;
      const int64_t start = std::clamp<int64_t>(static_cast<int64_t>(std::floor(centre - reach)) + 1, 0, inputs - taps);
      const auto weight = [&](int64_t tap) {
        return std::max(0.0, reach - std::abs(static_cast<double>(start + tap) - centre));
      };
      double total = 0;
      for (int64_t tap = 0; tap < taps; ++tap) total += weight(tap);
      for (int64_t tap = 0; tap < taps; ++tap) weights.push_back(static_cast<float>(weight(tap) / total));
      first.push_back(start);
    }
  }
};

void average_rows(const uint8_t* top, int64_t stride, const float* weights, int64_t taps, std::vector<float>& average) {
  float* const sums = average.data();
  const int64_t width = std::ssize(average);
  std::fill_n(sums, width, 0.0F);
  for (int64_t tap = 0; tap < taps; ++tap, top += stride) {
    const float weight = weights[tap];
    for (int64_t x = 0; x < width; ++x) sums[x] += weight * static_cast<float>(top[x]);
  }
}

void average_columns(const float* row, const AxisFilter& filter, uint8_t* to) {
  const int64_t taps = filter.taps, left = filter.first.front();
  const float* weights = filter.weights.data();
  for (const int64_t first : filter.first) {
    float sum = 0.5F;  // so that the cast rounds
    for (int64_t tap = 0; tap < taps; ++tap) sum += weights[tap] * row[first - left + tap];
    *to++ = static_cast<uint8_t>(std::min(sum, 255.0F));
    weights += taps;
  }
}

// As torchvision, which rounds a half to the even side.
int64_t margin_of_middle(int64_t whole, int64_t part) { return std::llrint(static_cast<double>(whole - part) / 2); }

/// The middle `size` pixels of the picture as it would be at the size `scaled`.
Tensor scaled_middle(const Tensor& image, Size2d scaled, Size2d size) {
  const AxisFilter down(image.size(1), scaled.height, margin_of_middle(scaled.height, size.height), size.height);
  const AxisFilter across(image.size(2), scaled.width, margin_of_middle(scaled.width, size.width), size.width);
  const Tensor source = image.stride(2) == 1 ? image : image.contiguous();
  Tensor result = empty({image.size(0), size.height, size.width}, image.options());
  std::vector<float> row(across.first.back() + across.taps - across.first.front());
  const int64_t stride = source.stride(1);
  auto* to = result.data<uint8_t>();
  for (int64_t channel = 0; channel < image.size(0); ++channel) {
    const uint8_t* plane = source.data<uint8_t>() + channel * source.stride(0) + across.first.front();
    for (int64_t y = 0; y < size.height; ++y, to += size.width) {
      average_rows(plane + down.first[y] * stride, stride, &down.weights[y * down.taps], down.taps, row);
      average_columns(row.data(), across, to);
    }
  }
  return result;
}

void check_resize(const char* function, const Tensor& image, Size2d size) {
  detail::forbid_in_trace(function);
  require_in(function, image.defined(), "the image is undefined");
  require_in(function, image.rank() == 3 && image.numel() > 0 && image.dtype() == DType::u8 && image.device().is_cpu(),
             "needs a u8 picture [channels, height, width] on the CPU, but got ", image.dtype(), ' ', image.shape(),
             " on ", image.device(), "; interpolate takes other tensors");
  detail::with_prefix([&] { detail::require_picture_size(size); }, function, ": ");
}

}  // namespace

Tensor resize(const Tensor& image, Size2d size) {
  check_resize("io::resize", image, size);
  return scaled_middle(image, size, size);
}

Tensor resize_and_crop(const Tensor& image, Size2d size) {
  check_resize("io::resize_and_crop", image, size);
  const int64_t height = image.size(1), width = image.size(2);
  const Size2d scaled(std::max(size.height, size.width * height / width),
                      std::max(size.width, size.height * width / height));
  return scaled_middle(image, scaled, size);
}

Tensor random_resized_crop(const Tensor& image, Size2d size, const ResizedCropOptions& options) {
  constexpr const char* function = "io::random_resized_crop";
  check_resize(function, image, size);
  for (const auto& [least, most] : {options.scale, options.ratio}) {
    require_in(function, least > 0 && least <= most && most < 1e6,
               "scale and ratio must each be a positive number and one no smaller, but got ", least, " and ", most);
  }
  const auto height = static_cast<double>(image.size(1)), width = static_cast<double>(image.size(2));
  const auto cut = [&](double rows, double columns, double down, double across) {
    const auto top = static_cast<int64_t>(down * (height - rows + 1)),
               left = static_cast<int64_t>(across * (width - columns + 1));
    const Tensor part = image.slice(1, top, top + std::llrint(rows)).slice(2, left, left + std::llrint(columns));
    return scaled_middle(part, size, size);
  };

  // As in torchvision, a box that does not fit is drawn again, and after ten tries the middle is taken.
  const Philox random(next_draw(Device::cpu()).state, nullptr);
  for (uint64_t attempt = 0; attempt < 10; ++attempt) {
    const Philox::Bits bits = random(attempt);
    const auto uniform = [&](int word) { return bits.word[word] * 0x1p-32; };
    const double area = height * width * std::lerp(options.scale.first, options.scale.second, uniform(0));
    const double ratio = options.ratio.first * std::pow(options.ratio.second / options.ratio.first, uniform(1));
    const double rows = std::round(std::sqrt(area / ratio)), columns = std::round(std::sqrt(area * ratio));
    if (rows >= 1 && rows <= height && columns >= 1 && columns <= width)
      return cut(rows, columns, uniform(2), uniform(3));
  }
  return cut(std::clamp(std::round(width / options.ratio.first), 1.0, height),
             std::clamp(std::round(height * options.ratio.second), 1.0, width), 0.5, 0.5);
}

}  // namespace kiln::io
