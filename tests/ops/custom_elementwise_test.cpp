// Elementwise ops as a user defines them: in a plain .cpp file, so that on a GPU they run through NVRTC.
#include <kiln/detail/functor_source.h>
#include <kiln/kernel.h>

#include <algorithm>
#include <cmath>

#include "support/nvrtc.h"

// Outside namespace kiln, and with no using-directive.
namespace {

#define SLOPE 0.25
KILN_FUNCTOR(Mixed, floating, (T x), { return kiln::math::exp(x) + math::sin(x) * T(SLOPE * M_PI) + std::atan(x); });
KILN_FUNCTOR(MultiplyAdd, numeric, (T a, T b, T c, T d), { return a * b + c * d; });
KILN_FUNCTOR(Near, predicate, (T a, T b), return math::abs(a - b) < 2 && a < INFINITY;);

constexpr double offset_in_file = 3;
KILN_FUNCTOR(HostOnly, floating, (T x), { return x + T(offset_in_file); });

}  // namespace

namespace kiln::test {
namespace {

const Op& mixed = define_elementwise<Mixed>({.name = "a \"name\" */ with\n#error any text\\"});
const Op& multiply_add = define_elementwise<MultiplyAdd>({.name = "user_multiply_add"});
const Op& near = define_elementwise<Near>({.name = "user_near"});
const Op& host_only = define_elementwise<HostOnly>({.name = "user_host_only"});

constexpr DType all_dtypes[] = {DType::f64, DType::f32, DType::f16, DType::bf16,
                                DType::i64, DType::i32, DType::u8,  DType::boolean};

std::vector<double> mixed_of(const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  for (double& value : values) value = std::exp(value) + std::sin(value) * M_PI / 4 + std::atan(value);
  return values;
}

KILN_DEVICE_SUITE(CustomElementwise);

TEST_P(CustomElementwise, RunsInEveryFloatingDtypeAndLayout) {
  const KernelLog log;
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    const Tensor x = rand({67, 48}, on_device(dtype));
    // Flat, flat with a tail, one element, by rows, misaligned, strided, empty.
    for (const Tensor& view : {x, x.flatten().slice(0, 0, 2051), x[0][0], x.slice(1, 8, 40), x.flatten().slice(0, 1),
                               scattered(x), x.slice(0, 0, 0)}) {
      EXPECT_TRUE(has_values(mixed({view}), mixed_of(view))) << "strides " << view.strides();
    }
  }
  EXPECT_EQ(log.count(mixed.name(), device().is_cuda() ? "nvrtc" : "elementwise"), 4 * 6);
}

TEST_P(CustomElementwise, BroadcastsAndTakesNumbersAndMixedDtypes) {
  const Tensor a = randn({5, 16}, on_device()), b = randn({16}, on_device()), c = randn({5, 1}, on_device());
  EXPECT_TRUE(is_close(apply_elementwise(multiply_add, {a, b, c, 3}), a * b + c * 3));
  EXPECT_TRUE(is_close(apply_elementwise(multiply_add, {2, a, a, -0.5}), a * 1.5));
  const Tensor counts = indices({1, -2, 3}), large = indices({int64_t{1} << 60});
  EXPECT_TRUE(has_values(apply_elementwise(multiply_add, {counts, floats({0.5}), counts, 1}), {1.5, -3, 4.5}));
  EXPECT_EQ(apply_elementwise(multiply_add, {large, 2, 1, 1}).item<int64_t>(), (int64_t{1} << 61) + 1);
  EXPECT_TRUE(has_values(mixed({counts}), mixed_of(counts)));
}

TEST_P(CustomElementwise, APredicateGivesBools) {
  const Tensor x = arange(19, on_device());
  const Tensor wanted = (x > 7) * (x < 11);
  EXPECT_TRUE(has_same_bits(apply_elementwise(near, {x, 9}), wanted));
  EXPECT_TRUE(has_same_bits(apply_elementwise(near, {scattered(x), 9}), wanted));
}

TEST_P(CustomElementwise, IsFirstUsedInsideCompile) {
  static const Op& op = define_elementwise<Mixed>({.name = "user_first_in_compile"});
  auto step = compile([](const Tensor& x) { return op({op({x}).slice(1, 1) * 0.1}); });
  for (int i = 0; i < 3; ++i) {
    const Tensor x = rand({4, 8}, on_device());
    const Tensor compiled = step(x);
    EXPECT_TRUE(has_same_bits(compiled, op({op({x}).slice(1, 1) * 0.1})));
  }
}

TEST_P(CustomElementwise, ABodyThatUsesItsFileIsAnErrorOnlyOnAGpu) {
  if (device().is_cpu()) {
    EXPECT_TRUE(has_values(host_only({floats({1})}), {4}));
    return;
  }
  EXPECT_TRUE(fails_with([] { host_only({floats({1})}); }, {"user_host_only: ", "\"offset_in_file\" is undefined"}));
  EXPECT_TRUE(has_values(floats({1}) + 1, {2}));
}

std::vector<const Op*> built_in_elementwise_ops() {
  std::vector<const Op*> ops = all_ops();
  std::erase_if(ops, [](const Op* op) {
    return detail::functor_of(*op) == nullptr || op == &mixed || op->name().starts_with("user_");
  });
  return ops;
}

bool has_kernel(const Op& op, std::string_view name) {
  return std::any_of(op.kernels().begin(), op.kernels().end(), [&](const Kernel& k) { return k.name == name; });
}

TEST(NvrtcKernel, StandsInOnlyForAPrecompiledOne) {
  for (const Op* op : built_in_elementwise_ops()) EXPECT_FALSE(has_kernel(*op, "nvrtc")) << op->name();
  const auto run = [](const Call& /*call*/) {};
  detail::add_precompiled_kernel("user_kernel_first", run);
  EXPECT_FALSE(has_kernel(define_elementwise<Mixed>({.name = "user_kernel_first"}), "nvrtc"));
  const Op& op = define_elementwise<Mixed>({.name = "user_op_first"});
  const bool is_cuda_build = find_op("add").kernels().size() > 1;
  EXPECT_EQ(has_kernel(op, "nvrtc"), is_cuda_build);
  detail::add_precompiled_kernel("user_op_first", run);
  EXPECT_FALSE(has_kernel(op, "nvrtc"));
}

class FunctorSource : public WithNvrtc {
 protected:
  static const std::string& code_of(const Op& op, DType dtype, int compute_capability) {
    return detail::rtc::compile(detail::elementwise_source(*detail::functor_of(op), dtype), compute_capability);
  }
};

TEST_F(FunctorSource, CompilesForEachDtypeAndArchitecture) {
  for (const int capability : {75, 90}) {
    for (const DType dtype : all_dtypes) {
      const std::string& code = code_of(multiply_add, dtype, capability);
      EXPECT_NE(code.find("elementwise_general"), std::string::npos) << dtype;
      for (const char* packed : {"elementwise_flat", "elementwise_rows"})
        EXPECT_EQ(code.find(packed) != std::string::npos, is_floating(dtype)) << dtype;
    }
    EXPECT_NO_THROW(code_of(mixed, capability == 75 ? DType::f64 : DType::bf16, capability));
    EXPECT_NO_THROW(code_of(near, DType::f16, capability));
  }
}

// One source holds them all, which is how a fused kernel would use them, and far quicker than one for each.
TEST_F(FunctorSource, EveryBuiltInFunctorCompiles) {
  const std::vector<const Op*> ops = built_in_elementwise_ops();
  ASSERT_GE(ops.size(), 15U);
  std::string text = "#include \"kiln/detail/elementwise_device.cuh\"\n#include \"kiln/kernel/math.h\"\n";
  text += "using namespace kiln;\n";
  for (size_t i = 0; i < ops.size(); ++i) {
    const detail::FunctorText& functor = *detail::functor_of(*ops[i]);
    text += detail::functor_definition(detail::concat('F', i), functor);
    for (const std::string_view type : {"float", "double", "int64_t"}) {
      if (type == "int64_t" && functor.domain == Domain::floating) continue;
      text += detail::concat("__global__ void k", i, '(', type, " (*x)[", functor.arity,
                             "]) { **x = detail::apply_to<F", i, ">(*x); }\n");
    }
  }
  for (const int capability : {75, 90})
    EXPECT_NO_THROW(detail::rtc::compile({text, detail::device_headers()}, capability));
}

TEST_F(FunctorSource, TheFlatKernelMovesSixteenBytes) {
  const std::string& ptx = code_of(mixed, DType::bf16, 990);
  const size_t start = ptx.find(".entry elementwise_flat");
  const std::string flat = ptx.substr(start, ptx.find(".entry", start + 1) - start);
  const auto has_wide = [&](const std::string& access) {
    return std::ranges::any_of(std::array{".v4.b32", ".v4.u32", ".v2.b64", ".v2.u64"},
                               [&](const char* type) { return flat.find(access + type) != std::string::npos; });
  };
  EXPECT_TRUE(has_wide("ld.global")) << flat;
  EXPECT_TRUE(has_wide("st.global")) << flat;
}

TEST_F(FunctorSource, AnErrorNamesWhatTheBodyLacks) {
  EXPECT_TRUE(fails_with([] { code_of(host_only, DType::f32, 75); }, {"\"offset_in_file\" is undefined"}));
}

}  // namespace
}  // namespace kiln::test
