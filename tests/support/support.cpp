#include "support/support.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "core/src/raw_allocators.h"

namespace kiln::test {
namespace {

void start_test() {
  manual_seed(1);
  set_allow_tf32(false);
}

/// A kernel's unreported error belongs to the test that caused it, not to the next one.
void finish_test() {
  set_allow_tf32(true);
  EXPECT_NO_THROW(synchronize());
}

}  // namespace

void OnDevice::SetUp() {
  if (GetParam() == DeviceType::cuda && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  start_test();
}

void OnDevice::TearDown() { finish_test(); }

void OnGpu::SetUp() {
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  start_test();
}

void OnGpu::TearDown() { finish_test(); }

Tensor OnDevice::floats(const std::vector<double>& values, const Shape& shape, DType dtype) {
  return tensor(values, shape, on_device(dtype));
}

Tensor OnDevice::floats(const std::vector<double>& values) {
  return floats(values, {static_cast<int64_t>(values.size())});
}

Tensor OnDevice::indices(const std::vector<int64_t>& values) { return tensor(values).to(device()); }

std::string device_suffix(const ::testing::TestParamInfo<DeviceType>& info) {
  return info.param == DeviceType::cuda ? "cuda" : "cpu";
}

double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return 1e-12;
    case DType::f32: return 1e-5;
    case DType::f16: return 2e-3;
    case DType::bf16: return 1.6e-2;
    default: return 0;
  }
}

::testing::AssertionResult has_values(const Tensor& actual, const std::vector<double>& wanted, double tolerance) {
  if (!actual.defined()) return ::testing::AssertionFailure() << "the tensor is undefined";
  if (tolerance < 0) tolerance = tolerance_of(actual.dtype());
  const std::vector<double> values = actual.to_vector<double>();
  if (values.size() != wanted.size()) {
    return ::testing::AssertionFailure() << actual.shape() << " does not have " << wanted.size() << " elements";
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const double got = values[i], want = wanted[i];
    const bool near = std::isfinite(want) && std::abs(got - want) <= tolerance * (1 + std::abs(want));
    if (near || got == want || (std::isnan(got) && std::isnan(want))) continue;
    return ::testing::AssertionFailure() << "element " << i << " of " << actual.dtype() << ' ' << actual.shape()
                                         << " is " << got << ", not " << want;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult is_close(const Tensor& actual, const Tensor& wanted, double tolerance) {
  if (actual.defined() && actual.shape() != wanted.shape()) {
    return ::testing::AssertionFailure() << "the shape is " << actual.shape() << ", not " << wanted.shape();
  }
  return has_values(actual, wanted.to_vector<double>(), tolerance);
}

::testing::AssertionResult has_same_bits(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) {
    return ::testing::AssertionFailure() << a.dtype() << ' ' << a.shape() << " against " << b.dtype() << ' '
                                         << b.shape();
  }
  const Tensor x = a.detach().to(Device::cpu()).contiguous(), y = b.detach().to(Device::cpu()).contiguous();
  if (x.numel() == 0 || std::memcmp(x.raw_data(), y.raw_data(), x.nbytes()) == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the bits differ; " << is_close(x, y, 0).message();
}

::testing::AssertionResult fails_with(const std::function<void()>& action,
                                      std::initializer_list<std::string_view> mentions) {
  try {
    action();
    synchronize();
  } catch (const Error& error) {
    for (const std::string_view mention : mentions) {
      if (std::string_view(error.what()).find(mention) != std::string_view::npos) continue;
      return ::testing::AssertionFailure() << "\"" << error.what() << "\" does not mention \"" << mention << "\"";
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "no kiln::Error was thrown";
}

Tensor scattered(const Tensor& tensor) {
  const NoGrad no_grad;
  const int rank = tensor.rank();
  Shape padded, reversed;
  for (int dim = rank - 1; dim >= 0; --dim) {
    padded.push_back(tensor.size(dim) + 1);
    reversed.push_back(dim);
  }
  const Scalar junk = is_floating(tensor.dtype()) ? Scalar(NAN) : Scalar(111);
  Tensor view =
      full({2 * padded.numel() + 1}, junk, tensor.options()).slice(0, 1, INT64_MAX, 2).view(padded).permute(reversed);
  for (int dim = 0; dim < rank; ++dim) view = view.slice(dim, 0, tensor.size(dim));
  view.copy_(tensor);
  return view;
}

// NOLINTBEGIN(concurrency-mt-unsafe): no test changes these variables
int case_count(int quick, int thorough) { return std::getenv("KILN_LONG_TESTS") != nullptr ? thorough : quick; }

bool large_tests_enabled() { return std::getenv("KILN_LARGE_TESTS") != nullptr; }
// NOLINTEND(concurrency-mt-unsafe)

bool is_cache_enabled() { return detail::is_caching_enabled(); }

}  // namespace kiln::test
