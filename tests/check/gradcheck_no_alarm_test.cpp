// Correct functions must pass, whatever the seed.
#include "check/gradcheck_support.h"

namespace kiln::test {
namespace {

using T = const Tensor&;

struct Correct {
  const char* name;
  std::vector<Shape> shapes;
  GradcheckFunction function;
  std::function<Tensor(T)> prepare = [](T x) { return x; };
};

Tensor normalised(T x) {
  const Tensor centred = x - mean(x, -1, {.keepdim = true});
  return centred / sqrt(mean(centred * centred, -1, {.keepdim = true}) + 1e-5);
}

/// Multiples of a half, so with zeros and ties; the last is a clear maximum.
Tensor on_a_grid(T x) {
  const Tensor grid = (x * 2).to(DType::i64).to(x.dtype()) / 2;
  grid.flatten()[-1].fill_(7);
  return grid;
}

/// As one kernel would: computed more precisely, and rounded once.
GradcheckFunction fused(Tensor (*function)(T)) {
  return [function](T x) { return function(x.to(DType::f64)).to(x.dtype()); };
}

std::vector<Correct> single_kernels() {
  return {
      {"tanh", {{6}}, fused(tanh)},
      {"exp", {{6}}, [](T x) { return exp(x); }},
      {"log", {{6}}, [](T x) { return log(x); }, [](T x) { return exp(x); }},
      {"softmax", {{2, 4}}, fused(softmax_of)},
      {"normalisation", {{6}}, fused(normalised)},
      {"matmul", {{2, 3}, {3, 2}}, [](T a, T b) { return matmul(a, b); }},
      {"mean", {{9}}, [](T x) { return mean(x); }},
      {"dropout", {{6}}, [](T x) { return dropout(x, 0.25); }},
      {"relu", {{12}}, [](T x) { return relu(x); }},
      {"relu at 0", {{6}}, [](T x) { return relu(x); }, on_a_grid},
      {"max-pool with ties", {{1, 1, 2, 4}}, [](T x) { return max_pool2d(x, 2); }, on_a_grid},
      {"jumps", {{6}}, [](T x) { return x + where(x > 0, 1, 0) - where(x < 0, 1, 0); }, on_a_grid},
  };
}

Tensor tail(T x) { return log(1 + exp(-abs(x))); }

std::vector<Correct> awkward_functions() {
  return {
      {"tiny outputs", {{6}}, [](T x) { return tanh(x) * 1e-15; }},
      {"huge outputs", {{6}}, [](T x) { return tanh(x) * 1e15; }},
      {"tiny inputs", {{6}}, [](T x) { return log(x); }, [](T x) { return exp(x) * 1e-8; }},
      {"tiny inputs in a large sum", {{6}}, [](T x) { return exp(x + 1); }, [](T x) { return x * 1e-12; }},
      {"huge inputs", {{6}}, [](T x) { return sqrt(x); }, [](T x) { return exp(x) * 1e12; }},
      {"inputs of all sizes", {{6}}, [](T x) { return log(x); }, [](T x) { return exp(6 * x); }},
      {"fine detail far from 0", {{6}}, [](T x) { return tanh(x - 1e5); }, [](T x) { return x + 1e5; }},
      {"cancellation", {{6}}, [](T x) { return (tanh(x) + 1e8) - 1e8; }},
      {"saturation", {{6}}, [](T x) { return tanh(x * 8); }},
      {"a tail that is added to 1", {{6}}, tail, [](T x) { return x * 30; }},
      {"that tail, scaled",
       {{6}},
       [](T x) { return tail(x) * 1000; },
       [](T x) {
         return cat({x * 30, x.slice(0, 0, 1)});
       }},
      {"a gradient that cancels", {{6}}, [](T x) { return sum(x - mean(x)); }},
      {"a stationary point", {{6}}, [](T x) { return x * x * x; }, [](T x) { return x * 0; }},
      {"f32 inside", {{6}}, [](T x) { return exp(x.to(DType::f32)).to(x.dtype()); }},
      {"kinks close by", {{6}}, [](T x) { return sum(relu(x - 1)); }, [](T x) { return 1 + x / sqrt(x * x) * 5e-6; }},
      {"a network", {{2, 3}, {4, 3}}, [](T x, T w) { return mean(log_softmax(relu(linear(x, w)), 1)); }},
  };
}

class GradcheckNoAlarm : public OnDevice {
 protected:
  using Check = GradcheckReport (*)(const GradcheckFunction&, const TensorList&, const GradcheckOptions&);

  static void expect_passes(Check check, const std::vector<Correct>& cases, DType dtype, bool is_only_dtype,
                            int quick_seeds) {
    const int seeds = device().type() == DeviceType::cpu ? case_count(quick_seeds, 2000) : 2;
    for (const Correct& correct : cases) {
      const GradcheckFunction function = is_only_dtype ? only_in(dtype, correct.function) : correct.function;
      for (int seed = 0; seed < seeds; ++seed) {
        manual_seed(seed);
        TensorList inputs;
        for (const Shape& shape : correct.shapes)
          inputs.push_back(correct.prepare(randn(shape, on_device(dtype))).requires_grad_());
        EXPECT_TRUE(check(function, inputs, {.fast_mode = seed % 2 == 1, .seed = static_cast<uint64_t>(seed)}))
            << correct.name << ", seed " << seed << ", at " << inputs[0];
      }
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, GradcheckNoAlarm, ::testing::Values(DeviceType::cpu, DeviceType::cuda), device_suffix);

TEST_P(GradcheckNoAlarm, InF64) { expect_passes(gradcheck, single_kernels(), DType::f64, false, 100); }

TEST_P(GradcheckNoAlarm, WhenBadlyScaled) { expect_passes(gradcheck, awkward_functions(), DType::f64, false, 100); }

TEST_P(GradcheckNoAlarm, InF32) { expect_passes(gradcheck, single_kernels(), DType::f32, false, 10); }

TEST_P(GradcheckNoAlarm, InBf16) { expect_passes(gradcheck, single_kernels(), DType::bf16, false, 10); }

TEST_P(GradcheckNoAlarm, InF32Only) { expect_passes(gradcheck, single_kernels(), DType::f32, true, 100); }

TEST_P(GradcheckNoAlarm, InF16Only) { expect_passes(gradcheck, single_kernels(), DType::f16, true, 10); }

TEST_P(GradcheckNoAlarm, InBf16Only) { expect_passes(gradcheck, single_kernels(), DType::bf16, true, 100); }

TEST_P(GradcheckNoAlarm, OfSecondOrder) { expect_passes(gradgradcheck, single_kernels(), DType::f64, false, 10); }

TEST_P(GradcheckNoAlarm, OfSecondOrderInF32Only) {
  expect_passes(gradgradcheck, single_kernels(), DType::f32, true, 10);
}

TEST_P(GradcheckNoAlarm, WhenStepsInF32CrossManyKinks) {
  for (int seed = 0; seed < case_count(2, 200); ++seed) {
    manual_seed(seed);
    const Tensor image = randn({2, 1, 24, 24}, on_device()), head = randn({2, 3, 11, 11}, on_device());
    const auto network = [&](T filters) { return mean(max_pool2d(relu(conv2d(image, filters)), 2) * head); };
    const GradcheckReport report = gradcheck(network, random_inputs({{3, 1, 3, 3}}, on_device()));
    EXPECT_EQ(report.method, GradcheckReport::Method::low_precision);
    EXPECT_TRUE(report.mismatches.empty()) << "seed " << seed << ": " << report;
  }
}

}  // namespace
}  // namespace kiln::test
