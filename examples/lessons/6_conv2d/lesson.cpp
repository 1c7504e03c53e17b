#include "harness/lesson.h"

#include "harness/registry.h"
#include "kiln/kernel/conv2d_attrs.h"
#include "kiln/ops/random.h"

namespace lesson {
namespace {

using namespace kiln;

/// A convolution that keeps the image's size.
struct Layer {
  int64_t images, channels, filters, height, width;
  int64_t side = 5, groups = 1;

  Shape x() const { return {images, channels, height, width}; }
  Shape weight() const { return {filters, channels / groups, side, side}; }
  Shape y() const { return {images, filters, height, width}; }

  Sample call(const Shape& first, const Shape& second, DType dtype) const {
    return {{randn(first, {dtype}), randn(second, {dtype})},
            conv2d_attrs(x(), weight(), {.padding = side / 2, .groups = groups})};
  }
};

Layer depthwise(int64_t images, int64_t channels, int64_t height, int64_t width) {
  return {images, channels, channels, height, width, 3, channels};
}

Sample forward(const Layer& layer, DType dtype) { return layer.call(layer.x(), layer.weight(), dtype); }
Sample input_grad(const Layer& layer, DType dtype) { return layer.call(layer.y(), layer.weight(), dtype); }
Sample weight_grad(const Layer& layer, DType dtype) { return layer.call(layer.x(), layer.y(), dtype); }

constexpr Layer simulated_layer = {1, 2, 4, 32, 64}, timed_layer = {32, 8, 8, 256, 256};

Table table(const char* op, Sample (*make)(const Layer&, DType), const std::vector<Layer>& checked,
            const Layer& simulated, const Layer& timed) {
  const auto samples = [=] {
    std::vector<Sample> all;
    all.reserve(checked.size());
    for (const Layer& layer : checked) all.push_back(make(layer, DType::f64));
    return all;
  };
  return {.op = op,
          .samples = samples,
          .simulated = [=] { return make(simulated, DType::f32); },
          .timed = [=] { return make(timed, DType::f32); },
          .rivals = {{"cuDNN in full f32", "cudnn"}, {"cuDNN with TF32", "cudnn", true}}};
}

std::vector<Table> tables_of_steps() {
  // Images smaller than a filter, with more than four channels on one side; then several ragged tiles each way.
  const Layer ragged = {1, 1, 1, 34, 35};
  return {table("conv2d", forward, {{2, 2, 5, 3, 4}, ragged}, simulated_layer, timed_layer),
          table("conv2d_input_grad", input_grad, {{2, 5, 2, 3, 4}, ragged}, {1, 4, 2, 32, 64}, timed_layer),
          table("conv2d_weight_grad", weight_grad, {{2, 2, 3, 3, 4}, ragged}, simulated_layer, timed_layer)};
}

std::vector<Table> tables_of_exercise() {
  return {table("conv2d", forward, {depthwise(2, 3, 2, 5), depthwise(1, 2, 34, 35)}, depthwise(1, 4, 32, 64),
                depthwise(32, 16, 256, 256))};
}

// Reading each output's nine pixels afresh takes 288 requests a block. A tile takes about 40, and strips 120.
std::string goal(const simulator::Counts& counts) {
  if (counts.loads.requests > 130 * counts.blocks)
    return "it loads too often: copy the tile to shared memory, and load each weight once for a whole strip";
  if (counts.shared_loads.requests > 160 * counts.blocks)
    return "it reads shared memory too often: a strip needs 3 columns of 10 pixels and 9 weights, each read once";
  return "";
}

}  // namespace

Lesson describe() {
  return {.title = "Lesson 6: direct convolution",
          .tables = build().is_exercise ? tables_of_exercise() : tables_of_steps(),
          .hint = "Step 3 has all the parts. Here the halo is one pixel wide, and there is no loop over channels.",
          .goal = goal};
}

}  // namespace lesson
