// Each test plants one realistic mistake, which must be found as its own kind and as nothing else.
#include <bit>
#include <map>

#include "check/planted_cpu_ops.h"

namespace kiln::test {
namespace {

/// A kernel that squares its input, and then makes the mistake.
template <class Mistake>
Kernel square_then(Mistake mistake, const Kernel& kernel = {.name = "loop"}) {
  const auto body = [mistake](const Call& call, auto* x, auto* y, int64_t n) {
    square_all(call, x, y, n);
    mistake(call, x, y, n);
  };
  return kernel_of(body, kernel);
}

Kernel with_scratch(size_t bytes) {
  return {.name = "loop", .scratch = [bytes](const Call&) { return bytes; }};
}

TEST(CheckOpFinds, WrongMaths) {
  const auto copy = [](const Call&, auto* x, auto* y, int64_t n) { std::copy_n(x, n, y); };
  EXPECT_TRUE(finds(check_square(kernel_of(copy)), Fault::wrong_values, "by the record's reference"));
}

TEST(CheckOpFinds, ARawPointerKernelThatClaimsToFollowStrides) {
  EXPECT_TRUE(finds(check_square(kernel_of(square_all, {.name = "raw", .strided = true})), Fault::wrong_layout,
                    "with the operands strided"));
}

TEST(CheckOpFinds, AStrideOfZeroTakenForOne) {
  const auto body = [](const Call& call, auto* x, auto* y, int64_t n) {
    const int64_t step = std::max<int64_t>(call.input(0).stride(0), 1);
    for (int64_t i = 0; i < n; ++i) y[i] = square(x[i * step]);
  };
  const OpRecord record{
      .name = {}, .kernels = {kernel_of(body, {.name = "steps", .strided = true})}, .samples = samples_shaped({{9}})};
  EXPECT_TRUE(finds(check_on_cpu(record), Fault::wrong_layout, "input 0 expanded"));
}

TEST(CheckOpFinds, AnAddressTakenToBeAligned) {
  const auto body = []<class T>(const Call& call, T* x, T* y, int64_t n) {
    square_all(call, reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(x) / 16 * 16), y, n);
  };
  EXPECT_TRUE(finds(check_square(kernel_of(body)), Fault::wrong_layout, "offset by one element"));
}

TEST(CheckOpFinds, AnElementwiseKernelThatIgnoresItsOutputsStrides) {
  const auto body = [](const Call& call, auto* x, auto* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = square(x[i * call.input(0).stride(0)]);
  };
  const OpRecord record{.name = {},
                        .kernels = {kernel_of(body, {.name = "steps", .strided = true})},
                        .elementwise = true,
                        .samples = samples_shaped({{9}})};
  EXPECT_TRUE(finds(check_on_cpu(record), Fault::wrong_layout, "between the elements of output 0"));
}

TEST(CheckOpFinds, ATailThatIsNotWritten) {
  const auto fours = [](const Call& call, auto* x, auto* y, int64_t n) { square_all(call, x, y, n / 4 * 4); };
  EXPECT_TRUE(finds(check_square(kernel_of(fours)), Fault::unwritten_output,
                    "1 of the 21 elements of output 0 were not written, the first at [2, 6]"));
}

TEST(CheckOpFinds, OnePastTheEnd) {
  const auto body = [](const Call& call, auto* x, auto* y, int64_t n) { square_all(call, x, y, n + 1); };
  EXPECT_TRUE(
      finds(check_square(kernel_of(body)), Fault::writes_outside, "past the end of output 0, first at element 21"));
}

TEST(CheckOpFinds, OneBeforeTheStart) {
  const Kernel kernel = square_then([](const Call&, auto*, auto* y, int64_t) { y[-1] = y[0]; });
  EXPECT_TRUE(finds(check_square(kernel), Fault::writes_outside, "before the start of output 0, first at element -1"));
}

TEST(CheckOpFinds, AddingIntoAnOutputThatWasNeverCleared) {
  const auto body = []<class T>(const Call&, T* x, T* y, int64_t n) {
    for (int64_t i = 0; i < n; ++i) y[i] = convert<T>(convert<double>(y[i]) + convert<double>(square(x[i])));
  };
  EXPECT_TRUE(finds(check_square(kernel_of(body)), Fault::reads_uninitialized, "output 0 is not cleared"));
}

TEST(CheckOpFinds, ScratchTakenToBeZero) {
  const auto add_total = []<class T>(const Call& call, T*, T* y, int64_t) {
    y[0] = convert<T>(convert<double>(y[0]) + *call.scratch<double>());
  };
  EXPECT_TRUE(finds(check_square(square_then(add_total, with_scratch(8))), Fault::reads_uninitialized, "scratch"));
}

TEST(CheckOpFinds, ScratchCountedInElementsAndNotInBytes) {
  const auto clear = [](const Call& call, auto*, auto*, int64_t n) { std::fill_n(call.scratch<float>(), n, 0.F); };
  EXPECT_TRUE(finds(check_square(square_then(clear, with_scratch(21))), Fault::writes_outside, "21 bytes of scratch"));
}

TEST(CheckOpFinds, AReadPastTheEndThatIsMaskedByMultiplying) {
  const auto add_masked = []<class T>(const Call&, T* x, T* y, int64_t n) {
    y[n - 1] = convert<T>(convert<double>(y[n - 1]) + 0 * convert<double>(x[n]));
  };
  EXPECT_TRUE(finds(check_square(square_then(add_masked)), Fault::reads_outside, "output 0 at [2, 6]"));
}

TEST(CheckOpFinds, AnInputUsedAsWorkingMemory) {
  const auto body = [](const Call& call, auto* x, auto* y, int64_t n) {
    square_all(call, x, x, n);
    std::copy_n(x, n, y);
  };
  EXPECT_TRUE(finds(check_square(kernel_of(body)), Fault::modified_input, "that needs `will_write`"));
}

TEST(CheckOpFinds, ATicketThatIsNotPutBack) {
  const Kernel kernel = square_then([](const Call& call, auto*, auto*, int64_t) { ++call.tickets()[3]; });
  EXPECT_TRUE(finds(check_square(kernel), Fault::tickets_left, "ticket 3"));
}

TEST(CheckOpFinds, AStaticCounter) {
  const auto add_count = []<class T>(const Call&, T*, T* y, int64_t) {
    static int calls = 0;
    y[0] = convert<T>(++calls % 100);
  };
  const OpRecord record{.name = {}, .kernels = {square_then(add_count)}, .reference = squared};
  EXPECT_TRUE(finds(check_on_cpu(record, {.harder_samples = false}), Fault::not_repeatable));
}

template <class Body>
CheckOpReport check_total(const Body& body, const Shape& shape) {
  return check_on_cpu({.name = {},
                       .infer = [](Call& call) { call.add_output({}, call.input(0).dtype()); },
                       .kernels = {kernel_of(body)},
                       .samples = samples_shaped({shape})});
}

TEST(CheckOpFinds, ASumKeptInSixteenBits) {
  const auto body = []<class T>(const Call&, T* x, T* y, int64_t n) {
    T total = convert<T>(0);
    for (int64_t i = 0; i < n; ++i) total = convert<T>(convert<double>(total) + convert<double>(x[i]));
    *y = total;
  };
  const CheckOpReport report = check_total(body, {6000});
  ASSERT_TRUE(finds(report, Fault::wrong_values, "by the same kernel in f64"));
  EXPECT_EQ(report.findings[0].dtype, DType::f16);
}

TEST(CheckOpFinds, ASumThatStartsFromTheFirstElementOfAnEmptyInput) {
  const auto body = []<class T>(const Call&, T* x, T* y, int64_t n) {
    auto total = convert<double>(x[0]);
    for (int64_t i = 1; i < n; ++i) total += convert<double>(x[i]);
    *y = convert<T>(total);
  };
  EXPECT_TRUE(finds(check_total(body, {5}), Fault::reads_outside, "inputs, emptied: f32 [0]"));
}

TEST(CheckOpFinds, AKernelThatTakesDtypesThatItCannotRun) {
  const auto run = [](const Call& call) {
    square_all(call, call.in<float>(0), call.out<float>(), call.output().numel());
  };
  EXPECT_TRUE(finds(check_square({.name = "floats", .run = run}), Fault::kernel_threw, "`accepts` should refuse"));
}

TEST(CheckOpFinds, InferenceThatReadsValues) {
  const auto infer = [](Call& call) {
    require(call.input(0).to_vector<double>().at(0) > 0, "needs positive values");
    infer_like_input(call);
  };
  EXPECT_TRUE(finds(check_on_cpu({.name = {}, .infer = infer, .kernels = {kernel_of(square_all)}}), Fault::wrong_replay,
                    "reads a tensor's values"));
}

TEST(CheckOpFinds, AResultCachedForATensorThatThenChanges) {
  const auto cache = std::make_shared<std::map<const void*, std::pair<Tensor, std::vector<double>>>>();
  const auto body = [cache]<class T>(const Call& call, T* x, T* y, int64_t n) {
    auto& [kept_alive, values] = (*cache)[&call.input(0).shape()];  // which all handles of one tensor share
    kept_alive = call.input(0);
    for (auto i = std::ssize(values); i < n; ++i) values.push_back(convert<double>(square(x[i])));
    for (int64_t i = 0; i < n; ++i) y[i] = convert<T>(values[i]);
  };
  EXPECT_TRUE(finds(check_square(kernel_of(body)), Fault::wrong_replay, "replayed on new values"));
  cache->clear();
}

TEST(CheckOpFinds, AKernelThatNoSampleReaches) {
  const auto is_large = [](const Call& call) { return call.input(0).numel() >= 1024; };
  const OpRecord record{
      .name = {}, .kernels = {kernel_of(square_all), kernel_of(square_all, {.name = "tiles", .accepts = is_large})}};
  EXPECT_TRUE(finds(check_on_cpu(record), Fault::unreached_kernel, "\"tiles\""));
}

TEST(CheckOpFinds, FaultsOfTheRecord) {
  const Kernel kernel = kernel_of(square_all);
  EXPECT_TRUE(finds(check_on_cpu({.name = {}, .kernels = {kernel}, .samples = samples_shaped({})}),
                    Fault::faulty_record, "`samples`"));
  EXPECT_TRUE(finds(check_on_cpu({}), Fault::faulty_record, "no kernel"));
  const auto refuse = [](Call&) { fail("needs rank 5"); };
  EXPECT_TRUE(
      finds(check_on_cpu({.name = {}, .infer = refuse, .kernels = {kernel}}), Fault::faulty_record, "needs rank 5"));
  const auto two = [](const TensorList& x, const Attrs&) { return TensorList{x[0], x[0]}; };
  EXPECT_TRUE(finds(check_on_cpu({.name = {}, .kernels = {kernel}, .reference = two}), Fault::faulty_record,
                    "gives 2 outputs"));
}

TEST(CheckOpFinds, AViewThatAssumesContiguousRows) {
  const auto diagonal = [](Call& call) { call.add_view({call.input(0).size(0)}, {call.input(0).size(1) + 1}); };
  const auto reference = [](const TensorList& x, const Attrs&) {
    return TensorList{x[0].reshape({-1}).slice(0, 0, INT64_MAX, x[0].size(1) + 1)};
  };
  const OpRecord record{.name = {}, .infer = diagonal, .samples = samples_shaped({{3, 3}}), .reference = reference};
  EXPECT_TRUE(finds(check_on_cpu(record), Fault::wrong_layout));
}

/// Checks a correct square with this rule.
CheckOpReport check_rule(std::function<TensorList(const Backward&)> rule) {
  return check_on_cpu(
      {.name = {}, .kernels = {kernel_of(square_all)}, .keeps = {keep_input(0)}, .backward = std::move(rule)});
}

TEST(CheckOpFinds, AGradientThatLacksAFactor) {
  EXPECT_TRUE(
      finds(check_rule([](const Backward& b) { return TensorList{b.grad() * b.input(0)}; }), Fault::wrong_gradient));
}

TEST(CheckOpFinds, AGradientInABroadcastShape) {
  const auto rule = [](const Backward& b) { return TensorList{(b.grad() * b.input(0) * 2).unsqueeze(0)}; };
  EXPECT_TRUE(finds(check_rule(rule), Fault::wrong_gradient, "[1, 3, 7]"));
}

TEST(CheckOpFinds, ASecondDerivativeThatDropsATerm) {
  const auto rule = [](const Backward& b) { return TensorList{b.grad() * (b.input(0) + b.input(0).detach())}; };
  EXPECT_TRUE(finds(check_rule(rule), Fault::wrong_second_gradient));
}

/// Checks a square whose rule copies with this kernel either the upstream gradient or the result.
CheckOpReport check_backward_kernel(const Kernel& kernel, bool is_given_upstream) {
  const Op& copy = plant({.name = {}, .kernels = {kernel}});
  return check_rule([&copy, is_given_upstream](const Backward& b) {
    return TensorList{is_given_upstream ? copy({b.grad()}) * b.input(0) * 2 : copy({b.grad() * b.input(0) * 2})};
  });
}

TEST(CheckOpFinds, ABackwardKernelGivenTheExpandedGradientOfASum) {
  const auto copy = [](const Call&, auto* x, auto* y, int64_t n) { std::copy_n(x, n, y); };
  EXPECT_TRUE(finds(check_backward_kernel(kernel_of(copy, {.name = "raw", .strided = true}), true), Fault::wrong_layout,
                    "the upstream gradient expanded"));
}

TEST(CheckOpFinds, ABackwardKernelThatReadsBf16AsF16) {
  const auto copy = []<class T>(const Call&, T* x, T* y, int64_t n) {
    using Read = std::conditional_t<sizeof(T) == 2, Half, T>;
    for (int64_t i = 0; i < n; ++i) y[i] = convert<T>(convert<double>(std::bit_cast<Read>(x[i])));
  };
  const CheckOpReport report = check_backward_kernel(kernel_of(copy), false);
  ASSERT_TRUE(finds(report, Fault::wrong_gradient, "by the same rule in f64"));
  EXPECT_EQ(report.findings[0].dtype, DType::bf16);
}

}  // namespace
}  // namespace kiln::test
