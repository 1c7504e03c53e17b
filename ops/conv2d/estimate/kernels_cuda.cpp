// The work of kiln's own kernels.
#include <cmath>

#include "conv2d/direct/direct.h"
#include "conv2d/estimate/work.h"
#include "conv2d/kernels.h"
#include "kiln/detail/dispatch.h"

namespace kiln::detail::conv {
namespace {

/// The side of the convolution that a correlation writes, or for a weight's gradient that of the forward pass.
struct WrittenSide {
  explicit WrittenSide(const Layer& layer)
      : reads(layer.is_input_grad() ? layer.out_per_group() : layer.in_per_group()),
        writes(layer.is_input_grad() ? layer.in_per_group() : layer.out_per_group()),
        height(layer.is_input_grad() ? layer.in_height : layer.out_height),
        width(layer.is_input_grad() ? layer.in_width : layer.out_width) {}

  int64_t reads, writes;  // channels of a group
  int64_t height, width;
};

/// cuBLASLt chooses the tiles. Without the tensor cores it takes about as long as for eight times the terms.
void count_library_product(Work& work, const Layer& layer, ProductSizes product) {
  if (!layer.has_tensor_cores) product.terms *= 8;
  count_tiles(work, layer, product, {.splits = 0, .batch = layer.groups});
}

// A filter that has no window of its own is taken three taps at a time, and each loads its inputs again.
Work depthwise_work(const Call& call) {
  const Layer layer = layer_of(call);
  const WrittenSide side(layer);
  const int64_t width = layer.filter_width, stride = layer.stride_width;
  const bool has_window =
      layer.dilation_width == 1 && (((width == 3 || width == 5) && stride <= 2) || (width == 7 && stride == 1));
  const int64_t run = has_window && width > 3 ? 8 : 4;
  const double outputs = layer.shared_out(times(layer.batch, layer.groups, side.height, padded(side.width, run)));
  Work work = plain_work(layer, "depthwise");
  work.products = has_window ? times(outputs, layer.filter_taps()) : 0;
  work.loaded = has_window ? 0 : times(outputs, padded(layer.filter_height, 3), width);
  work.stored = layer.shared_out(times(layer.x_size()));
  work.chain = times(layer.filter_taps());
  return work;
}

// A thread sums a strip of rows for up to four channels. Channels-last images are copied to and fro.
Work direct_work(const Call& call) {
  const Layer layer = layer_of(call);
  const WrittenSide side(layer);
  const bool is_tiled = direct::has_tiled_filter(layer) && layer.element <= 4;
  Work work = plain_work(layer, is_tiled ? "direct" : "direct plain");
  if (layer.is_channels_last) {
    work.repacks = 1;
    work.copied = times(layer.element,
                        (layer.in_channels > 1 ? layer.x_size() : 0) + (layer.out_channels > 1 ? layer.y_size() : 0));
  }
  const int64_t together = !is_tiled ? 1 : side.writes == 1 || side.writes == 3 ? side.writes : 4;
  const int64_t sets = layer.batch * layer.groups * ceil_div(side.writes, together);
  const double places = layer.shared_out(times(sets, padded(side.height, is_tiled ? 4 : 1), side.width));
  work.stored = times(places, together);
  work.products = times(work.stored, side.reads, layer.filter_taps());
  work.loaded = times(places, side.reads, layer.is_input_grad() ? 1 : layer.strides());
  work.rounds = layer.is_weight_grad() ? layer.shared_out(times(sets, side.reads)) : times(side.reads);
  work.chain = layer.is_weight_grad() ? 0 : times(side.reads, layer.filter_taps(), together);
  return work;
}

Work matmul_work(const Call& call) {
  constexpr double chunk_elements = 16 << 20;
  const Layer layer = layer_of(call);
  const int64_t windows = layer.batch * layer.out_pixels();
  Work work = plain_work(layer, layer.is_input_grad() ? "matmul dx" : "matmul");
  count_library_product(
      work, layer,
      layer.is_input_grad() ? ProductSizes{windows, layer.patch_size(), layer.out_per_group()} : product_of(layer));
  work.copied = times(windows, layer.in_channels, layer.filter_taps());
  work.repacks = layer.is_channels_last ? work.copied : 0;  // it gathers across the channels
  work.rounds = std::ceil((work.copied + times(layer.y_size())) / chunk_elements);
  work.stored = layer.is_input_grad() ? times(layer.x_size(), layer.filter_taps()) : times(layer.y_size());
  return work;
}

Work pointwise_work(const Call& call) {
  const Layer layer = layer_of(call);
  Work work = plain_work(layer, "pointwise");
  count_library_product(work, layer, product_of(layer));
  if (layer.patch_size() % layer.pack() != 0 || layer.out_channels % layer.pack() != 0) work.copied = work.bytes;
  return work;
}

}  // namespace

std::vector<std::pair<Kernel (*)(), Work>> work_of_kernels(const Call& call) {
  constexpr std::pair<Kernel (*)(), Work (*)(const Call&)> counters[] = {{depthwise_tiles_conv, depthwise_tiles_work},
                                                                         {depthwise_conv, depthwise_work},
                                                                         {pointwise_conv, pointwise_work},
                                                                         {direct_conv, direct_work},
                                                                         {window_conv, window_work},
                                                                         {matmul_conv, matmul_work}};
  std::vector<std::pair<Kernel (*)(), Work>> all;
  for (const auto& [kernel, count] : counters) {
    if (const auto accepts = kernel().accepts; !accepts || accepts(call)) all.emplace_back(kernel, count(call));
  }
  return all;
}

std::vector<std::pair<Kernel (*)(), Work>> work_of_kernels(const Op& op, const TensorList& inputs, const Attrs& attrs) {
  return work_of_kernels(CallAccess::infer(op, inputs, attrs));
}

}  // namespace kiln::detail::conv
