// The first release's API for writing ops.
#include <kiln/kernel.h>
#include <kiln/kernel/named_attrs.h>

#include "expect.h"

namespace v1 {
namespace {

using namespace kiln;

KILN_FUNCTOR(ScaledExp, floating, (T x, T scale), { return scale * math::exp(x); });

const Op& scaled_exp = define_elementwise<ScaledExp>({
    .name = "v1_scaled_exp",
    .keeps = {keep_input(0, 1), keep_output(0, 0)},
    .backward = [](const Backward& b) -> TensorList {
      return {b.needs(0) ? b.grad() * b.output() : Tensor(),
              b.needs(1) ? apply_elementwise(scaled_exp, {operand(b, 0), b.grad()}) : Tensor()};
    },
    .samples = [] { return elementwise_samples(2, -1, 1); },
});

struct Mirror {
  double scale = 1;
};

void infer_mirror(Call& call) {
  const Tensor& x = call.input(0);
  require(x.rank() == 2 && is_floating(x.dtype()), "needs a floating matrix but got ", x.shape());
  call.add_output(x.shape(), x.dtype());
}

void mirror_rows(const Call& call) {
  with_floating(call.output().dtype(), [&]<class T>() {
    const TensorView<const T, 2> x = call.in_view<T, 2>(0);
    const TensorView<T, 2> y = call.out_view<T, 2>();
    const auto scale = static_cast<Compute<T>>(call.attrs<Mirror>().scale);
    parallel_for(x.size(0), grain_for(x.size(1)), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        for (int64_t j = 0; j < x.size(1); ++j) y(i, j) = convert<T>(scale * x(i, x.size(1) - 1 - j));
      }
    });
  });
}

std::vector<Sample> mirror_samples() { return {{{randn({3, 5}, {.dtype = DType::f64})}, Mirror{0.5}}}; }

const Op& mirror = define_op({
    .name = "v1_mirror",
    .infer = infer_mirror,
    .kernels = {{.name = "rows", .device = DeviceType::cpu, .strided = true, .run = mirror_rows}},
    .backward = [](const Backward& b) -> TensorList {
      return {b.needs(0) ? mirror({b.grad()}, b.raw_attrs()) : Tensor()};
    },
    .samples = mirror_samples,
    .reference = [](const TensorList& in, const Attrs& attrs) -> TensorList {
      return {flip(in[0], 1) * attrs.as<Mirror>().scale};
    },
});

const Op& named_mirror = name_attrs<Mirror>({{"scale", &Mirror::scale}}, mirror);

void negate(const Call& call) {
  for (int64_t i = 0; i < call.output().numel(); ++i) call.out<float>()[i] = -call.in<float>(0)[i];
}

const Kernel& plain_neg =
    add_kernel("neg", {.name = "v1_plain",
                       .priority = -1,
                       .accepts = [](const Call& call) { return call.input(0).dtype() == DType::f32; },
                       .run = negate});

TEST(V1CustomOp, Elementwise) {
  const Tensor x = tensor<double>({0, std::log(2)}).requires_grad_();
  const Tensor y = apply_elementwise(scaled_exp, {x, 3});
  EXPECT_TRUE(holds(y, {3, 6}));
  EXPECT_TRUE(holds(grad(sum(y), {x})[0], {3, 6}));
  EXPECT_TRUE(check_op("v1_scaled_exp", {.device = Device::cpu(), .dtypes = {DType::f64, DType::bf16}}));
}

TEST(V1CustomOp, General) {
  const Tensor x = tensor<float>({1, 2, 3, 4}, {2, 2});
  EXPECT_TRUE(holds(mirror({x}, Mirror{2}), {4, 2, 8, 6}));
  EXPECT_TRUE(holds(find_op("v1_mirror")({x}, make_attrs(named_mirror, {{"scale", -1}})), {-2, -1, -4, -3}));
  EXPECT_TRUE(holds(compile([](const Tensor& t) { return mirror({t + 1}, Mirror{}); })(x), {3, 2, 5, 4}));
  EXPECT_THROW(mirror({x[0]}, Mirror{}), Error);
  const CheckOpReport report = check_op(mirror, {.device = Device::cpu()});
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_GT(report.second_gradient_entries, 0);
}

TEST(V1CustomOp, KernelForABuiltInOp) {
  const ForceKernel force("neg", plain_neg.name);
  const KernelLog log;
  EXPECT_TRUE(holds(-tensor<float>({1, -2}), {-1, 2}));
  EXPECT_EQ(log.count("neg", "v1_plain"), 1);
}

TEST(V1CustomOp, CustomGradient) {
  const CustomGradient square_with_slope_x{
      .name = "v1_square",
      .forward = [](const TensorList& in) -> TensorList { return {in[0] * in[0]}; },
      .keeps = {keep_input(0)},
      .backward = [](const Backward& b) -> TensorList { return {b.grad() * b.input(0)}; },
  };
  const Tensor x = tensor<float>({3}).requires_grad_();
  square_with_slope_x({x}).backward();
  EXPECT_TRUE(holds(x.grad(), {3}));
}

}  // namespace
}  // namespace v1
