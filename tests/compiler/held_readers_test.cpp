// Norms and rotations that run on the tile which a product holds.
#include "compiler/recorded_step.h"
#include "compiler/src/formula/holding.h"
#include "compiler/src/passes/formulas.h"
#include "support/nvrtc.h"
#include "support/random_cases.h"

namespace kiln::test {
namespace {

using Reader = Tensor (*)(const Tensor&);

Tensor by_heads(const Tensor& y, int64_t size) { return y.view({y.size(0), -1, size}); }
Tensor normed(const Tensor& y) { return layer_norm(y, {y.size(-1)}); }
Tensor turned(const Tensor& heads) {
  const TensorList halves = chunk(heads, 2, -1);
  return cat({halves[0] * 2 - halves[1], halves[0] + halves[1] * 3}, -1);
}

/// The formulas that read a product of [40, 192] on the CPU, as they would be held.
struct HeldOnCpu {
  explicit HeldOnCpu(Reader read) {
    const Tensor x = zeros({40, 16}, {DType::bf16}), weight = zeros({192, 16}, {DType::bf16});
    RecordedStep step([&] { return TensorList{read(linear(x, weight))}; });
    host.emplace(step.program.calls.front(), detail::Savings());
    const std::set<const Op*> refused;
    const detail::KernelLoader loader;
    detail::Formulas all(refused, loader);
    detail::Rewriter rewriter(step.program);
    detail::join_formulas(rewriter, all);
    formulas = detail::as_held(all.at(rewriter, rewriter.next_user(0, host->call.output())), *host);
  }

  /// The first column, the stride and the count; empty if the formulas cannot be held.
  Shape segments() const {
    if (formulas.empty()) return {};
    const detail::Segments found = detail::find_segments(formulas.front(), host.value()).value();
    return {found.first, found.stride, found.count};
  }

  std::optional<detail::Host> host;
  detail::FormulaList formulas;
};

TEST(HeldReaders, HaveTheSegmentsThatTheyReadTogether) {
  const std::pair<Reader, Shape> cases[] = {
      {normed, {0, 192, 1}},
      {[](const Tensor& y) { return normed(by_heads(y, 32)); }, {0, 32, 6}},
      {[](const Tensor& y) { return normed(y.slice(1, 64, 128)); }, {64, 64, 1}},
      {[](const Tensor& y) { return turned(by_heads(y, 48).slice(1, 1, 3)); }, {48, 48, 2}},
      {[](const Tensor& y) { return relu(y); }, {}},  // any kernel takes this
      {[](const Tensor& y) { return softmax(y, 0); }, {}},
      {[](const Tensor& y) {
         return normed(y.view({20, 384}));
       },
       {}},
      {[](const Tensor& y) { return normed(y.slice(0, 0, 20)); }, {}},
      {[](const Tensor& y) { return normed(y.slice(1, 8, 72)); }, {}},  // it may lie in two tiles
      {[](const Tensor& y) {
         return normed(y.view({-1, 128}));
       },
       {}},
      {[](const Tensor& y) { return y.slice(0, 1) - y.slice(0, 0, -1); }, {}},
      {[](const Tensor& y) { return softmax(by_heads(y, 32), 1); }, {}},
  };
  for (const auto& each : cases) EXPECT_EQ(HeldOnCpu(each.first).segments(), each.second) << &each - cases;
}

class HeldReaderSources : public WithNvrtc {};

TEST_F(HeldReaderSources, CompileWithoutAGpu) {
  HeldOnCpu held([](const Tensor& y) { return turned(by_heads(y, 48).slice(1, 0, 3)); });
  detail::Host& host = held.host.value();
  held.formulas.push_back(detail::storing_columns(host, 144, 192, 48));
  host.plan = {.name = "holding",
               .run = {},
               .header = "matmul/gpu/holding_product.cuh",
               .bodies = {{"product::holding::multiply<BFloat16, product::Holding{2, 1, 96, false, 2}>",
                           "product::PipelinedArguments", 256, 2, 2}},
               .held_tiles = 2};
  const detail::Fusion fusion{held.formulas, std::make_shared<detail::Host>(host)};
  EXPECT_TRUE(detail::rtc::compile(detail::generate_kernel(fusion).source, 90).starts_with("\177ELF"));
}

/// Products are of small whole numbers, so that every order of summing gives the same values.
class HeldReadersOnGpu : public OnGpu {
 protected:
  static Tensor whole(const Shape& shape, DType dtype) {
    return randint(-1, 2, shape, {.device = Device::cuda()}).to(dtype);
  }

  /// Holds the compiled step to the eager one and to itself, and counts the products that hold their tiles.
  static int count_holding(const std::function<TensorList()>& body, double tolerance) {
    const auto run = [](auto& step) {
      manual_seed(3);
      return step();
    };
    auto step = compile(body);
    const TensorList wanted = run(body), first = run(step);
    const KernelLog log;
    const TensorList again = run(step);
    const int count = log.count("fused_linear", "holding") + log.count("fused_matmul", "holding");
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Tensor wide = wanted[i].to(DType::f32), error = amax(abs(first[i] - wide)) / amax(abs(wide));
      EXPECT_LE(error.item<double>(), tolerance) << "result " << i << " of\n" << step.explain();
      EXPECT_TRUE(all(again[i] == first[i]).item<bool>()) << "result " << i;
    }
    return count;
  }

  static bool can_hold() { return Device::cuda().compute_capability() == 90; }
};

TEST_F(HeldReadersOnGpu, NormsAgreeWithEagerInBothDirectionsAtRandomSizes) {
  RandomCases random(2);
  const int cases = case_count(10, 200);
  int held = 0;
  for (int i = 0; i < cases && !HasFailure(); ++i) {
    const DType dtype = i % 3 == 0 ? DType::f16 : DType::bf16;
    const int64_t rows = (i % 2 == 0 ? 8448 : 16896) - random.below(300), width = 8 * (6 + random.below(43));
    const int64_t terms = 8 * (1 + random.below(i % 3 == 1 ? 90 : 30));
    const Tensor a = whole({rows, terms}, dtype), into = whole({width, terms}, dtype), bias = whole({width}, dtype);
    const Tensor back = whole({terms, width}, dtype),
                 scale = randn({width}, {.device = Device::cuda()}).requires_grad_();
    const Tensor x = randn({rows, width}, {.device = Device::cuda()}).requires_grad_();
    SCOPED_TRACE(::testing::Message() << dtype << ' ' << rows << " x " << width << " x " << terms);
    const auto norm_of = [&](const Tensor& y) {
      return i % 4 < 2 ? layer_norm(y, {width}, scale, scale)
                       : y * rsqrt(mean(y * y, -1, {.keepdim = true}) + 0.1) * scale;
    };
    held += count_holding(
        [&] {
          const NoGrad no_grad;
          const Tensor y = linear(a, into, bias), total = x + dropout(y, i % 5 == 0 ? 0.5 : 0);
          return TensorList{total, norm_of(total), i % 3 == 2 ? y : total};
        },
        1e-5);
    held += count_holding(
        [&] {
          return grad(norm_of(x), {x, scale}, {.grad_outputs = {matmul(a, back).to(DType::f32)}});
        },
        1e-4);
  }
  EXPECT_GE(held, can_hold() ? cases : 0);  // the rule leaves some to the library
}

// A third of the columns is not rotated, and must still reach its reader.
TEST_F(HeldReadersOnGpu, RotationsAgreeWithEager) {
  for (const auto& [size, heads] : {std::pair{48, 3}, {64, 4}, {128, 1}, {32, 5}}) {
    for (const bool interleaved : {false, true}) {
      const Tensor x = whole({41, 200, 136}, DType::bf16), weight = whole({3 * heads * size, 136}, DType::bf16);
      const auto body = [&, head_size = size] {
        const TensorList parts = chunk(linear(x, weight).view({41, 200, -1, head_size}).transpose(1, 2), 3, 1);
        const auto rotated = [&](const Tensor& part) {
          return rotary_embedding(part, {}, {.interleaved = interleaved});
        };
        return TensorList{rotated(parts[interleaved ? 2 : 0]), rotated(parts[1]),
                          flip(parts[interleaved ? 0 : 2], {0})};
      };
      EXPECT_EQ(count_holding(body, 0), can_hold() ? 1 : 0) << size << ' ' << interleaved;
    }
  }
}

TEST_F(HeldReadersOnGpu, EachHeadMayHaveItsOwnNormWithATotal) {
  const Tensor x = whole({9001, 72}, DType::bf16), weight = whole({960, 72}, DType::bf16);
  const auto body = [&] {
    const Tensor heads = normed(by_heads(linear(x, weight), 64).to(DType::f32));
    return TensorList{heads, sum(heads * heads, {0, 1})};
  };
  EXPECT_EQ(count_holding(body, 1e-4), can_hold() ? 1 : 0);
}

TEST_F(HeldReadersOnGpu, AReaderThatOverwritesAnOperandRunsAfterwards) {
  const Tensor x = whole({16384, 128}, DType::bf16), weight = whole({128, 128}, DType::bf16);
  const auto body = [&] {
    const Tensor own = flip(x, {0}), y = linear(own, weight);
    own.copy_(y - amax(y, 1, {.keepdim = true}));
    return TensorList{flip(own, {0})};
  };
  EXPECT_EQ(count_holding(body, 0), 0);
}

}  // namespace
}  // namespace kiln::test
