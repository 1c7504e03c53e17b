#include <kiln/kernel.h>

#include <numeric>

#include "random/batches.h"
#include "random/distributions.h"

// These ops fill input 0. Input 1 is the draw's base.
namespace kiln {
namespace {

using detail::RandintAttrs;
using detail::ShuffleRound;

template <class Distribution>
void fill(const Call& call, RandomState state, const Distribution& distribution) {
  using T = typename Distribution::Value;
  constexpr int count = Distribution::count;
  T* out = call.input(0).data<T>();
  constexpr int64_t per_batch = count * std::tuple_size_v<detail::BitsBatch>;
  const int64_t total = call.input(0).numel();
  if (const auto* base = call.in<int64_t>(1)) state = {state.seed + base[0], state.draw + base[1]};
  const Philox philox(state, nullptr);
  parallel_for(ceil_div(total, per_batch), grain_for(4 * per_batch), [&](int64_t begin, int64_t end) {
    detail::BitsBatch batch;
    // Always a whole batch: a scalar tail would round differently from the vector maths.
    std::array<T, per_batch> values;
    for (int64_t first = begin * per_batch; first < end * per_batch; first += per_batch) {
      detail::fill_batch(state, first / count, batch);
      for (size_t i = 0; i < batch.size(); ++i) distribution({batch[i], philox, first / count + i}, &values[i * count]);
      std::copy_n(values.begin(), std::min(per_batch, total - first), out + first);
    }
  });
}

template <template <class> class Distribution>
const Op& define_floating_fill(const char* name) {
  return define_op({
      .name = name,
      .infer =
          [](Call& call) {
            require(is_floating(call.input(0).dtype()), "needs a floating dtype but got ", call.input(0).dtype());
            call.will_write(0);
          },
      .kernels = {{.name = "philox",
                   .run =
                       [](const Call& call) {
                         with_floating(call.input(0).dtype(),
                                       [&]<class T>() { fill(call, call.attrs<RandomState>(), Distribution<T>{}); });
                       }}},
      .samples =
          [] {
            std::vector<Sample> samples;
            for (const Shape& shape : {Shape{3, 7}, Shape{}, Shape{0, 2}}) {
              samples.push_back({{zeros(shape, {.dtype = DType::f64})}, RandomState{1, 2}});
            }
            return samples;
          },
      .has_fixed_samples = true,  // far in a tail, the further random bits of f64 show
  });
}

const Op& rand_op = define_floating_fill<detail::Uniform>("rand");
const Op& randn_op = define_floating_fill<detail::Normal>("randn");

/// Fails unless the dtype holds every integer from `first` to `last`.
void require_exact(DType dtype, int64_t first, int64_t last) {
  const auto within = [&](int64_t least, int64_t most) {
    require(first >= least && last <= most, "would give values from ", first, " to ", last, " but ", dtype,
            " holds every integer only from ", least, " to ", most);
  };
  switch (dtype) {
    case DType::f64: return within(-(int64_t{1} << 53), int64_t{1} << 53);
    case DType::f32: return within(-(1 << 24), 1 << 24);
    case DType::f16: return within(-2048, 2048);
    case DType::bf16: return within(-256, 256);
    case DType::i64: return;
    case DType::i32: return within(INT32_MIN, INT32_MAX);
    case DType::u8: return within(0, UINT8_MAX);
    case DType::boolean: return within(0, 1);
  }
}

void infer_randint(Call& call) {
  const auto& attrs = call.attrs<RandintAttrs>();
  require_exact(call.input(0).dtype(), attrs.low,
                static_cast<int64_t>(static_cast<uint64_t>(attrs.low) + attrs.range - 1));
  call.will_write(0);
}

void run_randint(const Call& call) {
  const auto& attrs = call.attrs<RandintAttrs>();
  with_dtype(call.input(0).dtype(), [&]<class T>() {
    fill(call, attrs.state, detail::UniformInteger<T>{attrs.low, attrs.range});
  });
}

const Op& randint_op = define_op({
    .name = "randint",
    .infer = infer_randint,
    .kernels = {{.name = "philox", .run = run_randint}},
    .samples =
        [] {
          return std::vector<Sample>{
              {{zeros({5, 3}, {.dtype = DType::i64})}, RandintAttrs{{1, 2}, INT64_MIN, UINT64_MAX}},
              {{zeros({9}, {.dtype = DType::f64})}, RandintAttrs{{3, 4}, -5, 12}},
              {{zeros({}, {.dtype = DType::u8})}, RandintAttrs{{5, 6}, 0, 256}},
              {{zeros({0}, {.dtype = DType::i32})}, RandintAttrs{{7, 8}, 0, 2}}};
        },
});

void infer_randperm(Call& call) {
  require_exact(call.input(0).dtype(), 0, call.input(0).numel() - 1);
  call.will_write(0);
}

/// One round on the pairs of places (`lower` + i, `upper` - i), for i below `count`.
void swap_pairs(const ShuffleRound round, int64_t* values, int64_t lower, int64_t upper, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t a = values[lower + i], b = values[upper - i], change = (a ^ b) & round.coin(upper - i);
    values[lower + i] = a ^ change;
    values[upper - i] = b ^ change;
  }
}

/// One round on places [begin, end), which are each other's mirror images.
void swap_mirrored(const ShuffleRound& round, int64_t* values, int64_t begin, int64_t end) {
  parallel_for((end - begin) / 2, grain_for(4), [&](int64_t first, int64_t last) {
    swap_pairs(round, values, begin + first, end - 1 - first, last - first);
  });
}

/// Swapping the values, last round first, gives what following each place gives, with one coin for each pair.
void run_randperm(const Call& call) {
  const Tensor& out = call.input(0);
  const int64_t n = out.numel();
  const Philox philox(call.attrs<RandomState>(), call.in<int64_t>(1));
  auto* const values = out.dtype() == DType::i64 ? out.data<int64_t>() : call.scratch<int64_t>();
  std::iota(values, values + n, 0);
  for (int i = ShuffleRound::count - 1; i >= 0 && n > 0; --i) {
    const ShuffleRound round(philox, i, n);
    swap_mirrored(round, values, 0, round.pivot() + 1);
    swap_mirrored(round, values, round.pivot() + 1, n);
  }
  with_dtype(out.dtype(), [&]<class T>() { std::transform(values, values + n, out.data<T>(), convert<T, int64_t>); });
}

size_t randperm_scratch(const Call& call) {
  return call.input(0).dtype() == DType::i64 ? 0 : call.input(0).numel() * sizeof(int64_t);
}

const Op& randperm_op = define_op({
    .name = "randperm",
    .infer = infer_randperm,
    .kernels = {{.name = "swap_or_not", .scratch = randperm_scratch, .run = run_randperm}},
    .samples =
        [] {
          return std::vector<Sample>{{{zeros({300}, {.dtype = DType::i64})}, RandomState{1, 2}},
                                     {{zeros({5}, {.dtype = DType::f64})}, RandomState{3, 4}},
                                     {{zeros({0}, {.dtype = DType::i32})}, RandomState{5, 6}}};
        },
});

/// A new tensor, filled by `op` from the next draw.
template <class MakeAttrs = std::identity>
Tensor drawn(const Op& op, const Shape& shape, const TensorOptions& options, DType default_dtype,
             const MakeAttrs& make_attrs = {}) {
  Tensor out = empty(shape, {options.dtype.value_or(default_dtype), options.device});
  const Draw draw = next_draw(out.device());
  op.call({out, draw.base}, make_attrs(draw.state));
  return out;
}

}  // namespace

Tensor rand(const Shape& shape, const TensorOptions& options) { return drawn(rand_op, shape, options, DType::f32); }

Tensor randn(const Shape& shape, const TensorOptions& options) { return drawn(randn_op, shape, options, DType::f32); }

Tensor rand_like(const Tensor& input, const LikeOptions& options) {
  return rand(input.shape(), options.or_those_of(input));
}

Tensor randn_like(const Tensor& input, const LikeOptions& options) {
  return randn(input.shape(), options.or_those_of(input));
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const TensorOptions& options) {
  require_in("randint", low < high, "low must be below high but they are ", low, " and ", high);
  const uint64_t range = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  return drawn(randint_op, shape, options, DType::i64, [&](RandomState state) {
    return RandintAttrs{state, low, range};
  });
}

Tensor randperm(int64_t n, const TensorOptions& options) {
  require_in("randperm", n >= 0, "n must not be negative but is ", n);
  return drawn(randperm_op, {n}, options, DType::i64);
}

}  // namespace kiln
