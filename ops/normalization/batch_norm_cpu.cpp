// One pass takes two sums for each channel, in f64, and a second writes the output. Vector lanes run across the
// channels where those are innermost, and else along each channel's plane.
#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>

#include "normalization/batch_norm.h"

namespace kiln::normalization {
namespace {

struct Sums {
  double plain, weighted;
};

/// Splits the work, and lays out the scratch: sums for each chunk of x, then four numbers for each channel.
template <class C>
class Passes {
 public:
  explicit Passes(const Call& call) : extent_(channel_extent(call)), scratch_(call.scratch<double>()) {
    // The cut depends on the shape alone, so the order of additions does not depend on the threads.
    chunks_ = std::clamp<int64_t>(std::min(extent_.outer / 8, call.input(0).numel() / parallel_grain), 1, 16);
  }

  size_t scratch_bytes() const { return (2 * chunks_ + 4) * extent_.size * sizeof(double); }

  int64_t channels() const { return extent_.size; }
  int64_t inner() const { return extent_.inner; }
  C* for_channels(int which) const { return reinterpret_cast<C*>(scratch_ + (2 * chunks_ + which) * extent_.size); }

  /// Has terms(index, channel, plain, weighted) add each element to two sums, and calls record(channel, sums).
  template <class Terms, class Record>
  void sum(const Terms& terms, const Record& record) const {
    const int64_t count = extent_.size;
    std::fill_n(scratch_, 2 * chunks_ * count, 0.0);
    if (extent_.inner == 1) {
      parallel_for(chunks_, 1, [&](int64_t begin, int64_t end) {
        for (int64_t chunk = begin; chunk < end; ++chunk) sum_across(chunk, terms);
      });
    } else {
      parallel_for(chunks_ * count, grain_for(extent_.outer / chunks_ * extent_.inner),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t i = begin; i < end; ++i) sum_along(i / count, i % count, terms);
                   });
    }
    for (int64_t channel = 0; channel < count; ++channel) {
      Sums total{};
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        total.plain += sums_of(chunk)[channel];
        total.weighted += sums_of(chunk)[count + channel];
      }
      record(channel, total);
    }
  }

  /// Sets each out[index] to map_of(channel) of the inputs there.
  template <class T, class MapOf, class... Inputs>
  void write(T* out, const MapOf& map_of, const Inputs*... inputs) const {
    const int64_t count = extent_.size, inner = extent_.inner;
    if (inner == 1) {
      return parallel_for(extent_.outer, grain_for(count), [&](int64_t begin, int64_t end) {
        write_across(begin * count, end * count, count, out, map_of, inputs...);
      });
    }
    parallel_for(extent_.outer * count, grain_for(inner), [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane)
        write_along(plane * inner, (plane + 1) * inner, out, map_of(plane % count), inputs...);
    });
  }

 private:
  // The loops take everything by value, so that their stores cannot alias it.

  double* sums_of(int64_t chunk) const { return scratch_ + 2 * chunk * extent_.size; }
  int64_t first_of(int64_t chunk) const { return chunk * extent_.outer / chunks_; }

  template <class Terms>
  void sum_across(int64_t chunk, const Terms terms) const {
    const int64_t count = extent_.size, end = first_of(chunk + 1) * count;
    double* sums = sums_of(chunk);
    for (int64_t start = first_of(chunk) * count; start < end; start += count) {
#pragma omp simd
      for (int64_t channel = 0; channel < count; ++channel)
        terms(start + channel, channel, sums[channel], sums[count + channel]);
    }
  }

  template <class Terms>
  void sum_along(int64_t chunk, int64_t channel, const Terms terms) const {
    constexpr int lanes = 16;
    const int64_t inner = extent_.inner, end = first_of(chunk + 1);
    std::array<double, lanes> plain = {}, weighted = {};
    for (int64_t outer = first_of(chunk); outer < end; ++outer) {
      const int64_t start = (outer * extent_.size + channel) * inner;
      int64_t i = 0;
      for (; i + lanes <= inner; i += lanes) {
#pragma omp simd
        for (int lane = 0; lane < lanes; ++lane) terms(start + i + lane, channel, plain[lane], weighted[lane]);
      }
      for (int lane = 0; i + lane < inner; ++lane) terms(start + i + lane, channel, plain[lane], weighted[lane]);
    }
    sums_of(chunk)[channel] = std::accumulate(plain.begin(), plain.end(), 0.0);
    sums_of(chunk)[extent_.size + channel] = std::accumulate(weighted.begin(), weighted.end(), 0.0);
  }

  template <class T, class MapOf, class... Inputs>
  static void write_across(int64_t begin, int64_t end, int64_t count, T* out, const MapOf map_of,
                           const Inputs*... inputs) {
    // GCC does not vectorise the loop if the map is a temporary of its own body.
    const auto value = [=](int64_t at, int64_t channel) { return map_of(channel)(convert<C>(inputs[at])...); };
    for (int64_t start = begin; start < end; start += count) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[start + i] = convert<T>(value(start + i, i));
    }
  }

  template <class T, class Map, class... Inputs>
  static void write_along(int64_t begin, int64_t end, T* out, const Map map, const Inputs*... inputs) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) out[i] = convert<T>(map(convert<C>(inputs[i])...));
  }

  AroundDim extent_;
  double* scratch_;
  int64_t chunks_;
};

template <class T>
void normalize(const Call& call) {
  using C = Compute<T>;
  const Passes<C> passes(call);
  const ChannelForward<T> forward(call);
  const T* x = call.in<T>(0);
  C *mean = passes.for_channels(0), *scale = passes.for_channels(1), *shift = passes.for_channels(2);
  if (forward.training) {
    C* origin = mean;  // a channel's first value: summed about it, a large mean costs no digits
    for (int64_t c = 0; c < passes.channels(); ++c)
      origin[c] = forward.count > 0 ? convert<C>(x[c * passes.inner()]) : 0;
    const auto add_terms = [x, origin](int64_t i, int64_t c, double& plain, double& weighted) {
      const double offset = convert<C>(x[i]) - origin[c];
      plain += offset;
      weighted += offset * offset;
    };
    passes.sum(add_terms, [&](int64_t c, Sums sums) {
      const double offset = sums.plain / static_cast<double>(std::max<int64_t>(forward.count, 1));
      const double spread = math::max(sums.weighted - sums.plain * offset, 0.0);
      forward.record(c, static_cast<C>(origin[c] + offset), static_cast<C>(spread));
    });
  }
  if (!gives_y(call)) return;
  for (int64_t c = 0; c < passes.channels(); ++c) {
    const ChannelMap<C> map = forward.map(c, true);
    std::tie(mean[c], scale[c], shift[c]) = std::tie(map.mean, map.scale, map.shift);
  }
  const auto map_of = [=](int64_t c) { return ChannelMap<C>{mean[c], scale[c], shift[c]}; };
  passes.write(call.out<T>(), map_of, x);
}

template <class T>
void differentiate(const Call& call) {
  using C = Compute<T>;
  const Passes<C> passes(call);
  const ChannelGradient<T> gradient(call);
  const T *x = call.in<T>(0), *dy = call.in<T>(2);
  C *mean = passes.for_channels(0), *scale = passes.for_channels(1);
  C *level = passes.for_channels(2), *slope = passes.for_channels(3);
  for (int64_t c = 0; c < passes.channels(); ++c) mean[c] = gradient.mean.get(c);
  const auto add_terms = [=](int64_t i, int64_t c, double& plain, double& weighted) {
    const C value = convert<C>(x[i]), grad = convert<C>(dy[i]);
    plain += grad;
    weighted += grad * (value - mean[c]);
  };
  passes.sum(add_terms, [&](int64_t c, Sums sums) {
    gradient.record(c, static_cast<C>(sums.plain), static_cast<C>(sums.weighted));
    const ChannelGradientMap<T> map = gradient.map(c, true);
    std::tie(scale[c], level[c], slope[c]) = std::tie(map.scale, map.level, map.slope);
  });
  const auto map_of = [=](int64_t c) { return ChannelGradientMap<T>{mean[c], scale[c], level[c], slope[c]}; };
  passes.write(call.out<T>(), map_of, x, dy);
}

size_t scratch_bytes(const Call& call) { return Passes<double>(call).scratch_bytes(); }

void run_forward(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() { normalize<T>(call); });
}

void run_gradient(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() { differentiate<T>(call); });
}

const bool has_forward = add_channel_kernels({"batch_norm", "batch_statistics"}, {0},
                                             {.name = {}, .scratch = scratch_bytes, .run = run_forward});
const bool has_gradient =
    add_channel_kernels({"batch_norm_grad"}, {0, 2}, {.name = {}, .scratch = scratch_bytes, .run = run_gradient});

}  // namespace
}  // namespace kiln::normalization
