// Layers whose samples are too small to fill a block, and cannot be made longer because their attributes hold sizes.
// Each call of the forward and the backward pass runs by every kernel that takes it.
#include <kiln/detail/dispatch.h>
#include <kiln/detail/observer.h>
#include <kiln/kernel/require.h>
#include <kiln/kiln.h>

#include "cases.h"
#include "src/check_op/checker.h"

namespace kiln::test {
namespace {

using Layer = std::function<Tensor(const TensorList&)>;

class CallCollector : detail::LaunchObserver {
 public:
  CallCollector() : LaunchObserver(Interest::names) {}
  std::vector<Call> calls;

 private:
  void observe(const detail::Launch& launch, const std::function<void()>& run) override {
    run();
    if (launch.call.op().kernels().size() > 2) calls.push_back(launch.call);  // more than one for each device
  }
};

std::vector<Call> calls_of(const Layer& layer, const TensorList& leaves) {
  CallCollector collector;
  const Tensor y = layer(leaves);
  grad(y, leaves, {.grad_outputs = {y.detach()}});
  return std::move(collector.calls);
}

void run_by_each_kernel(const Call& call) {
  const NoGrad no_grad;
  for (const Kernel& kernel : call.op().kernels()) {
    if (&kernel == &detail::CallAccess::kernel(call) || !checking::would_run(kernel, call)) continue;
    const ForceKernel force(call.op().name(), kernel.name);
    call.op().call(call.inputs(), detail::CallAccess::attrs(call));
  }
}

CaseGroup layer_group(const std::string& name, const std::vector<Shape>& shapes, const Layer& layer,
                      bool takes_images = true) {
  const auto run = [=](DType dtype, bool channels_last) {
    TensorList leaves;
    for (const Shape& shape : shapes) {
      const Tensor values = randn(shape).to(dtype).to(Device::cuda());
      leaves.push_back((channels_last && shape.rank() == 4 ? to_channels_last(values) : values).requires_grad_());
    }
    for (const Call& call : calls_of(layer, leaves)) run_by_each_kernel(call);
  };
  const auto visit_each = [=](const VisitCase& visit) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      visit({detail::concat(dtype), Case::Kind::given, [&] { run(dtype, false); }});
      if (takes_images) visit({detail::concat(dtype, ", channels-last"), Case::Kind::given, [&] { run(dtype, true); }});
    }
  };
  return {name, visit_each};
}

CaseGroup convolution(const Shape& x, const Shape& weight, const Conv2dOptions& options) {
  return layer_group(detail::concat("conv2d of ", x, " by ", weight), {x, weight, {weight[0]}},
                     [options](const TensorList& in) { return conv2d(in[0], in[1], in[2], options); });
}

CaseGroup attention(int64_t head_size, const AttentionOptions& options) {
  const Shape queries = {1, 2, 139, head_size}, keys = {1, 2, 197, head_size};
  const auto layer = [options](const TensorList& in) {
    return scaled_dot_product_attention(in[0], in[1], in[2], options);
  };
  return layer_group(detail::concat("attention with heads of ", head_size), {queries, keys, keys}, layer, false);
}

}  // namespace

std::vector<CaseGroup> layer_cases() {
  return {
      convolution({2, 3, 21, 60}, {4, 3, 5, 5}, {.padding = 2}),
      convolution({2, 6, 21, 59}, {3, 6, 7, 7}, {.stride = 2, .padding = 3}),
      convolution({3, 1, 19, 18}, {32, 1, 3, 3}, {.padding = 1}),
      convolution({2, 32, 13, 18}, {48, 32, 3, 3}, {.padding = 1}),
      convolution({2, 24, 17, 11}, {24, 1, 3, 3}, {.padding = 1, .groups = 24}),
      convolution({2, 16, 1, 301}, {24, 8, 1, 5}, {.dilation = {1, 3}, .groups = 2}),
      convolution({2, 37, 1, 301}, {37, 1, 1, 19}, {.padding = {0, 9}, .groups = 37}),
      convolution({2, 37, 1, 257}, {37, 1, 1, 3}, {.padding = {0, 5}, .dilation = {1, 40}, .groups = 37}),
      convolution({3, 37, 15, 13}, {37, 1, 5, 9}, {.stride = 2, .padding = 3, .groups = 37}),
      convolution({2, 3, 23, 29}, {70, 3, 4, 11}, {.stride = 4, .padding = 2}),
      convolution({2, 24, 13, 41}, {3, 24, 3, 7}, {.padding = 1, .dilation = 2}),
      attention(32, {.is_causal = true}),
      attention(48, {.dropout_p = 0.1}),
      attention(64, {.window = 90}),
      attention(128, {}),
      layer_group("pooling", {{3, 24, 18, 22}},
                  [](const TensorList& in) { return avg_pool2d(max_pool2d(max_pool2d(in[0], 2), 3), 2); }),
      layer_group(
          "the top 5", {{3, 2500}}, [](const TensorList& in) { return topk(in[0], 5).values; }, false),
  };
}

}  // namespace kiln::test
