#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "conv2d/geometry.h"
#include "kiln/kernel/layout.h"

// How long a convolution takes on a GPU, from its sizes alone. Each way to run one counts its work, and each count has
// a rate for that way: the time is the sum of their products. So a choice never depends on a timing, and repeats.
//
//   kernels_cuda.cpp   the counts of kiln's kernels; those that choose tiles count in their own folders
//   engines_cudnn.cpp  the counts of cuDNN's engines, from their settings
//   rates.h            the rates, which bench/convolutions/fit.py fits to a sweep
namespace kiln::detail::conv {

/// What an estimate knows of a call.
struct Layer : ConvGeometry {
  ConvPass pass;
  int64_t element;  ///< Its bytes.
  bool is_channels_last, has_tensor_cores;
  int64_t multiprocessors;

  bool is_weight_grad() const { return pass == ConvPass::weight_grad; }
  bool is_input_grad() const { return pass == ConvPass::input_grad; }
  /// The elements in 16 bytes.
  int64_t pack() const { return 16 / element; }
  bool has_whole_packs() const { return in_per_group() % pack() == 0 && out_per_group() % pack() == 0; }
  int64_t strides() const { return stride_height * stride_width; }
  int64_t x_size() const { return batch * in_channels * in_pixels(); }
  int64_t y_size() const { return batch * out_channels * out_pixels(); }
  int64_t weights() const { return out_channels * patch_size(); }
  /// The share of each multiprocessor.
  double shared_out(double count) const { return count / static_cast<double>(multiprocessors); }
  /// The blocks of the busiest multiprocessor. Many even out.
  double busiest(int64_t blocks) const;

  friend auto operator<=>(const Layer&, const Layer&) = default;
};

Layer layer_of(const Call& call);

/// Each kernel counts in units of its own, since its rates are fitted to them.
struct Work {
  std::string method;  ///< The row of rates.h.
  double bytes = 0;    ///< Of the three tensors.
  double repacks = 0;  ///< Of layouts or paddings that are not the kernel's own.
  double copied = 0;   ///< By those repacks, or element by element.
  double rounds = 0;   ///< Launches, or barriers, that follow one another.
  // The next three are those of the busiest multiprocessor.
  double products = 0;
  double loaded = 0;  ///< Into shared memory or registers.
  double stored = 0;
  double chain = 0;  ///< Steps of one block that wait for each other, which limit a GPU that is not full.

  /// The first is 1, for the launch.
  using Counts = std::array<double, 9>;
  Counts counts() const { return {1, bytes, repacks, copied, rounds, products, loaded, stored, chain}; }
  /// Infinite for a method that has no rates.
  double microseconds() const;
};

struct Rates {
  std::string_view method;
  Work::Counts microseconds;  ///< For one of each count.
};

/// With only its bytes counted. The method's name gets the suffix " dw" for a weight's gradient.
Work plain_work(const Layer& layer, const std::string& method);

/// A convolution as a matrix product, of `rows` by `terms` and `terms` by `columns`.
struct ProductSizes {
  int64_t rows, columns, terms;
};

/// That of `groups` groups together, with each tap's channels padded to a multiple of `depth`.
ProductSizes product_of(const Layer& layer, int64_t groups = 1, int64_t depth = 1);

struct ProductTiles {
  int64_t rows = 64, columns = 64;
  int64_t splits = 1;  ///< Of the terms. 0 stands for as many as fill the GPU.
  int64_t batch = 1;   ///< Products in a launch.
  int64_t launches = 1;
};

/// Adds the counts of a product in which each block makes a tile.
void count_tiles(Work& work, const Layer& layer, const ProductSizes& product, const ProductTiles& tiles);

constexpr int64_t padded(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }
/// A product that may not fit an integer.
template <class... Numbers>
constexpr double times(Numbers... factors) {
  return (static_cast<double>(factors) * ...);
}

/// Of each of kiln's general kernels that accepts the call, which must not be empty.
std::vector<std::pair<Kernel (*)(), Work>> work_of_kernels(const Call& call);
/// The same for a call that is not made.
std::vector<std::pair<Kernel (*)(), Work>> work_of_kernels(const Op& op, const TensorList& inputs, const Attrs& attrs);
/// Each for a call that its kernel accepts.
Work window_work(const Call& call);
Work depthwise_tiles_work(const Call& call);

/// A time that cuDNN hardly beats. Asking it for more takes up to a tenth of a second, and a second the first time.
double least_cudnn_microseconds(const Layer& layer);
/// Nothing if cuDNN declines the call.
std::optional<double> cudnn_microseconds(const Call& call);

}  // namespace kiln::detail::conv
