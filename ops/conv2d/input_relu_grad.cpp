// conv2d_input_grad, cleared where input 2, a relu's output, is not positive. A pass of `compile` calls it; it has no
// backward rule.
#include "conv2d/pass.h"
#include "kiln/kernel.h"

namespace kiln::detail {
namespace {

const Op& input_grad() { return find_op("conv2d_input_grad"); }

void infer(Call& call) {
  input_grad().record().infer(call);
  const Tensor &y = call.input(2), &dx = call.output();
  require(y.shape() == dx.shape() && y.dtype() == dx.dtype(), "the relu's output is ", y.dtype(), " ", y.shape(),
          " but the gradient is ", dx.dtype(), " ", dx.shape());
}

std::vector<Sample> samples() {
  std::vector<Sample> samples = input_grad().record().samples();
  for (Sample& each : samples) each.inputs.push_back(relu(input_grad()(each.inputs, each.attrs) * -1 + 0.5));
  return samples;
}

const Kernel& cpu_kernel_of_input_grad() {
  return *std::ranges::find_if(input_grad().kernels(), [](const Kernel& kernel) {
    return kernel.device == DeviceType::cpu && kernel.name == "direct";
  });
}

void run_on_cpu(const Call& call) {
  cpu_kernel_of_input_grad().run(call);
  const ConvGeometry g = geometry_of(call);
  with_floating(call.output().dtype(), [&]<class T>() {
    const Images<T> dx(call.output()), y(call.input(2));
    const int64_t grain = ceil_div(int64_t{1} << 15, g.in_channels);
    parallel_for(g.batch * g.in_pixels(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        const int64_t image = pixel / g.in_pixels(), row = pixel / g.in_width % g.in_height,
                      column = pixel % g.in_width;
        T* const values = dx.at(image, 0, row, column);
        const T* const gates = y.at(image, 0, row, column);
        for (int64_t channel = 0; channel < g.in_channels; ++channel) {
          T& value = values[channel * dx.channel_stride];
          value = convert<double>(gates[channel * y.channel_stride]) <= 0 ? convert<T>(0.0F) : value;
        }
      }
    });
  });
}

const Op& op = define_op({
    .name = "conv2d_input_relu_grad",
    .infer = infer,
    .kernels = {{.name = "direct",
                 .strided = true,
                 .scratch = [](const Call& call) { return cpu_kernel_of_input_grad().scratch(call); },
                 .run = run_on_cpu}},
    .samples = samples,
    .reference = [](const TensorList& inputs, const Attrs& attrs) -> TensorList {
      return {find_op("relu_grad")({inputs[2], input_grad()({inputs[0], inputs[1]}, attrs)})};
    },
    .cost = [](const Call& call) { return input_grad().record().cost(call); },
});

}  // namespace
}  // namespace kiln::detail
