// Direct convolution on the CPU. A thread takes one band of one image and group at a time, and copies it into planes
// that stay in its cache: widened, padded, and with x split by the phases of the stride. Planes of x and y have the
// same pitch, so that what a filter tap sees is x's plane from some offset on, lying pixel for pixel over y's plane.
// Whatever the options, each pass is then a sum over such lines:
//
//   y[channel]  = sum over taps of weight * x[tap]
//   dx[tap]    += sum over channels of weight * dy[channel]
//   dweight    += dy[channel] . x[tap]
//
// A vector may run into the gap between two rows, where y is ignored and dy is zero. That zero makes NaN of an x or a
// weight that is not finite, so sums that come out as NaN are taken again without the gaps.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

#include "conv2d/cpu/copy.h"
#include "conv2d/cpu/planes.h"
#include "conv2d/definition.h"
#include "conv2d/kernels.h"
#include "matmul/cpu_product.h"

namespace kiln::detail::conv {
namespace cpu {
namespace {

/// One band of one image and group.
struct Item {
  int64_t image, group;
  Band band;
};

template <class T>
class Convolution {
  using F = Compute<T>;

 public:
  Convolution(const Call& call, const Epilogue* epilogue)
      : plan_(call),
        g_(plan_.g),
        x_(plan_.is_mirrored ? operands_of(call).y : operands_of(call).x),
        weight_(operands_of(call).weight),
        y_(plan_.is_mirrored ? operands_of(call).x : operands_of(call).y),
        bias_(pass_of(call) == ConvPass::forward ? call.in<T>(2) : nullptr),
        bias_stride_(bias_ != nullptr ? call.input(2).stride(0) : 0),
        epilogue_(epilogue),
        scratch_(call.scratch()),
        // A compiled step keeps its scratch when the number of threads grows.
        workers_(std::min(plan_.wanted_workers(),
                          static_cast<int64_t>((call.scratch_bytes() - plan_.shared.bytes()) / plan_.own.bytes()))) {}

  /// Returns false if it is an input gradient with a weight that is not finite. It has then run no epilogue.
  bool run() {
    lay_out_lines();
    const bool has_finite_weights = plan_.pass == ConvPass::weight_grad || pack_factors();
    const bool is_final = has_finite_weights || (plan_.pass == ConvPass::forward && !plan_.is_mirrored);
    parallel_for(workers_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker)
        work(worker, epilogue_ != nullptr && is_final ? epilogue_->finisher() : nullptr);
    });
    if (plan_.pass == ConvPass::weight_grad) add_up_workers();
    return is_final;
  }

 private:
  template <class U>
  U* shared(size_t offset) const {
    return reinterpret_cast<U*>(scratch_ + offset);
  }
  template <class U = F>
  U* own(int64_t worker, size_t offset) const {
    return shared<U>(plan_.shared.bytes() + worker * plan_.own.bytes() + offset);
  }

  /// Calls `body(tap, channel, row, column)` for each place in a filter. The input gradient numbers channels
  /// innermost, or a tile would add to lines that overlap, each waiting for the last one's store.
  template <class Body>
  void for_each_tap(const Body& body) const {
    const bool by_channel = plan_.pass == ConvPass::input_grad;
    const int64_t channels = g_.in_per_group();
    for (int64_t c = 0; c < channels; ++c) {
      for (int64_t r = 0, place = 0; r < g_.filter_height; ++r) {
        for (int64_t s = 0; s < g_.filter_width; ++s, ++place) {
          body(by_channel ? place * channels + c : c * g_.filter_taps() + place, c, r, s);
        }
      }
    }
  }

  void lay_out_lines() {
    for_each_tap([&](int64_t tap, int64_t c, int64_t r, int64_t s) {
      const int64_t row = r * g_.dilation_height;
      const int64_t column = s * g_.dilation_width;
      const int64_t phase = row % g_.stride_height * plan_.column_phases + column % g_.stride_width;
      shared<int64_t>(plan_.tap_offsets)[tap] = c * plan_.x_plane + phase * plan_.phase_size +
                                                row / g_.stride_height * plan_.pitch + column / g_.stride_width;
    });
    for (int64_t k = 0; k < g_.out_per_group(); ++k) shared<int64_t>(plan_.channel_offsets)[k] = k * plan_.y_plane;

    const int64_t end = plan_.bands.max_rows() * plan_.pitch;
    for (int64_t at = 0; at < end || start_count_ % lines::width != 0;) {
      shared<int64_t>(plan_.starts)[start_count_++] = at;
      at += plan_.lanes;
      if (at < end && at % plan_.pitch >= g_.out_width) at += plan_.pitch - at % plan_.pitch;
    }
  }

  /// Calls `body(group, channel in the group, tap, weight)` for each weight, which takes `work` operations.
  template <class Body>
  void for_each_weight(int64_t work, const Body& body) const {
    const int64_t per_group = g_.out_per_group();
    parallel_for(g_.out_channels, grain_for(g_.patch_size() * work), [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) {
        for_each_tap([&, group = k / per_group, channel = k % per_group](int64_t tap, int64_t c, int64_t r, int64_t s) {
          body(group, channel, tap,
               plan_.is_mirrored ? *weight_.at(group * g_.in_per_group() + c, channel, g_.filter_height - 1 - r,
                                               g_.filter_width - 1 - s)
                                 : *weight_.at(k, c, r, s));
        });
      }
    });
  }

  F* factors(int64_t group) const { return shared<F>(plan_.factors) + group * plan_.group_weights; }
  F* sums(int64_t worker, int64_t group) const { return own(worker, plan_.sums) + group * plan_.group_weights; }

  LongSums<F> running_sums(int64_t worker, int64_t group) const {
    const int64_t terms = own<int64_t>(worker, plan_.terms)[group];
    return {sums(worker, group), own(worker, plan_.totals) + (plan_.has_totals ? group * plan_.group_weights : 0),
            plan_.group_weights, terms};
  }

  /// Follows each addition to a group's sums.
  void count_term(int64_t worker, int64_t group) const {
    running_sums(worker, group).added();
    ++own<int64_t>(worker, plan_.terms)[group];
  }

  /// Returns whether all are finite.
  bool pack_factors() const {
    for (int64_t k = 0; k < g_.out_channels; ++k)
      shared<F>(plan_.biases)[k] = bias_ != nullptr ? convert<F>(bias_[k * bias_stride_]) : F{0};
    std::atomic<bool> is_finite = true;
    const bool forward = plan_.pass == ConvPass::forward;
    const int64_t sources = forward ? g_.patch_size() : g_.out_per_group();
    for_each_weight(4, [&](int64_t group, int64_t k, int64_t tap, T weight) {
      factors(group)[forward ? lines::factor_index(k, tap, sources) : lines::factor_index(tap, k, sources)] =
          convert<F>(weight);
      if (!std::isfinite(convert<F>(weight))) is_finite.store(false, std::memory_order_relaxed);
    });
    return is_finite;
  }

  void add_up_workers() const {
    const int64_t taps = g_.patch_size(), columns = plan_.panel_columns;
    if (workers_ > 1) {
      F* const totals = sums(0, 0);
      parallel_for(g_.groups * plan_.group_weights, grain_for(4 * workers_), [&](int64_t begin, int64_t end) {
        for (int64_t worker = 1; worker < workers_; ++worker) {
          std::transform(totals + begin, totals + end, sums(worker, 0) + begin, totals + begin, std::plus());
        }
      });
    }
    for_each_weight(4, [&](int64_t group, int64_t k, int64_t tap, T& weight) {
      const F total = sums(0, group)[columns > 0 ? tap * columns + k : k * taps + tap];
      weight = convert<T>(total);
    });
  }

  void work(int64_t worker, const Epilogue::Finisher& finisher) const {
    const lines::Lines<F> x{own(worker, plan_.x_planes), shared<int64_t>(plan_.tap_offsets), g_.patch_size()};
    const lines::Lines<F> y{own(worker, plan_.y_planes), shared<int64_t>(plan_.channel_offsets), g_.out_per_group()};
    const int64_t* all_starts = shared<int64_t>(plan_.starts);
    const int64_t summed_groups = plan_.pass == ConvPass::weight_grad ? g_.groups : 0;
    std::fill_n(sums(worker, 0), summed_groups * plan_.group_weights, F{0});
    std::fill_n(own<int64_t>(worker, plan_.terms), summed_groups, 0);

    int64_t last_band = -1;  // loading the same band of another image or group leaves the zeros around it
    for (int64_t i = plan_.items() * worker / workers_; i < plan_.items() * (worker + 1) / workers_; ++i) {
      const int64_t bands = plan_.bands.count();
      const int64_t band = i / g_.groups % bands;
      const bool is_clean = std::exchange(last_band, band) == band;
      const Item item{i / g_.groups / bands, i % g_.groups, plan_.bands[band]};
      const int64_t* last = std::lower_bound(all_starts, all_starts + start_count_, item.band.rows * plan_.pitch);
      const lines::Starts starts{all_starts, last - all_starts};

      if (!is_clean || plan_.pass == ConvPass::input_grad) std::fill_n(x.data, g_.in_per_group() * plan_.x_plane, F{0});
      if (plan_.pass != ConvPass::input_grad) load_x(item, x.data);
      if (plan_.pass == ConvPass::forward) {
        lines::mix(y, x, factors(item.group), starts, shared<const F>(plan_.biases) + item.group * y.count);
        store_y(item, y.data);
        if (finisher) finish(finisher, y_, item, y.count, item.band.first_row, item.band.rows, g_.out_width);
      } else if (plan_.panel_columns > 0) {
        add_dots_in_panels(worker, item, x);
      } else {
        if (!is_clean) std::fill_n(y.data, y.count * plan_.y_plane, F{0});
        load_y(item, y.data, plan_.pitch);
        if (plan_.pass == ConvPass::input_grad) {
          lines::mix<F>(x, y, factors(item.group), starts, nullptr);
          store_x(item, x.data);
          const auto [first_row, rows, top, bottom] = item.band;
          if (finisher) finish(finisher, x_, item, g_.in_per_group(), top, bottom - top, g_.in_width);
        } else {
          add_dots(worker, item, y, x, starts);
        }
      }
    }
    for (int64_t group = 0; group < summed_groups; ++group) running_sums(worker, group).finish();
  }

  void add_dots(int64_t worker, const Item& item, const lines::Lines<F>& y, const lines::Lines<F>& x,
                lines::Starts starts) const {
    for (int64_t first = 0; first < starts.count; first += lines::most_terms) {
      const lines::Starts piece{starts.at + first, std::min(lines::most_terms, starts.count - first)};
      lines::add_dots(sums(worker, item.group), y, x, piece, {item.band.rows, g_.out_width, plan_.pitch});
      count_term(worker, item.group);
    }
  }

  void add_dots_in_panels(int64_t worker, const Item& item, const lines::Lines<F>& x) const {
    if constexpr (std::is_same_v<F, float>) {
      F* const panels = own(worker, plan_.panels);
      const auto [dy, layout] = y_matrix(item, own(worker, plan_.y_planes));
      // A piece is some whole rows, or a part of one.
      const int64_t width = g_.out_width, height = std::max<int64_t>(lines::most_terms / width, 1);
      for (int64_t top = 0; top < item.band.rows; top += height) {
        for (int64_t left = 0; left < width; left += lines::most_terms) {
          const lines::Rows piece{std::min(height, item.band.rows - top), std::min(lines::most_terms, width - left),
                                  plan_.pitch};
          pack_panels(panels, element_at(dy, layout, 0, top * width + left, 0), layout, piece.count * piece.length,
                      g_.out_per_group());
          lines::add_dots(sums(worker, item.group), {x.data + top * plan_.pitch + left, x.offsets, x.count}, piece,
                          panels, plan_.panel_columns);
          count_term(worker, item.group);
        }
      }
    }
  }

  /// The item's dy as [pixels, channels]: where it lies, if that will do, or else in the planes.
  std::pair<const F*, MatrixLayout> y_matrix(const Item& item, F* planes) const {
    if constexpr (std::is_same_v<T, F>) {
      const F* const dy = y_channels(item).first.data;
      if (y_.row_stride == g_.out_width * y_.column_stride) {
        if (y_.column_stride == 1) return {dy, {.leading = y_.channel_stride, .transposed = true}};
        if (y_.channel_stride == 1) return {dy, {.leading = y_.column_stride}};
      }
    }
    load_y(item, planes, g_.out_width);
    return {planes, {.leading = plan_.y_plane, .transposed = true}};
  }

  /// The indices i below `count` for which `origin + i * stride` lies in [low, high).
  static std::pair<int64_t, int64_t> inside(int64_t origin, int64_t stride, int64_t count, int64_t low, int64_t high) {
    const auto steps_to = [&](int64_t limit) {
      return std::min(ceil_div(std::max<int64_t>(limit - origin, 0), stride), count);
    };
    return {steps_to(low), steps_to(high)};
  }

  /// Calls `body(pixels of x, their place in the planes, channels, rows, columns)` for x from row `low` up to `high`.
  template <class Body>
  void for_each_x_plane(const Item& item, F* planes, int64_t low, int64_t high, const Body& body) const {
    const int64_t channels = g_.in_per_group();
    for (int64_t phase = 0; phase < plan_.row_phases * plan_.column_phases; ++phase) {
      const int64_t top = item.band.first_row * g_.stride_height + phase / plan_.column_phases - g_.pad_top;
      const int64_t left = phase % plan_.column_phases - g_.pad_left;
      const auto [first_row, end_row] = inside(top, g_.stride_height, item.band.rows + plan_.extra_rows, low, high);
      const auto [first, end] = inside(left, g_.stride_width, plan_.pitch, 0, g_.in_width);
      if (first >= end || first_row >= end_row || channels == 0) continue;
      T* const pixels =
          x_.at(item.image, item.group * channels, top + first_row * g_.stride_height, left + first * g_.stride_width);
      const Pixels<T> image{pixels, g_.stride_height * x_.row_stride, g_.stride_width * x_.column_stride};
      const Pixels<F> plane{planes + phase * plan_.phase_size + first_row * plan_.pitch + first, plan_.pitch};
      body(Channels<T>{image, x_.channel_stride}, Channels<F>{plane, plan_.x_plane}, channels, end_row - first_row,
           end - first);
    }
  }

  void load_x(const Item& item, F* planes) const {
    for_each_x_plane(item, planes, 0, g_.in_height,
                     [](auto x, auto plane, auto... sizes) { copy_channels(plane, x, sizes...); });
  }

  void store_x(const Item& item, F* planes) const {
    const int64_t top = item.band.own_begin, bottom = item.band.own_end;
    const int64_t channels = g_.in_per_group(), first = item.group * channels;
    // A stride may step over pixels, and the output_padding of a transposed convolution may lie beyond every tap.
    if (g_.stride_height > plan_.row_phases || g_.stride_width > plan_.column_phases ||
        g_.in_height + g_.pad_top > (g_.out_height + plan_.extra_rows) * g_.stride_height ||
        g_.in_width + g_.pad_left > plan_.pitch * g_.stride_width) {
      F zero = 0;
      for (int64_t c = first; c < first + channels; ++c) {
        copy_pixels(pixels_of(x_, item.image, c, top), Pixels<F>{&zero, 0, 0}, bottom - top, g_.in_width);
      }
    }
    for_each_x_plane(item, planes, top, bottom, copy_channels<T, F>);
  }

  static Pixels<T> pixels_of(const Images<T>& images, int64_t image, int64_t channel, int64_t row) {
    return {images.at(image, channel, row, 0), images.row_stride, images.column_stride};
  }

  Channels<T> y_channels(const Item& item) const {
    return {pixels_of(y_, item.image, item.group * g_.out_per_group(), item.band.first_row), y_.channel_stride};
  }

  void load_y(const Item& item, F* planes, int64_t pitch) const {
    copy_channels(Channels<F>{{planes, pitch}, plan_.y_plane}, y_channels(item), g_.out_per_group(), item.band.rows,
                  g_.out_width);
  }

  void store_y(const Item& item, F* planes) const {
    const int64_t channels = g_.out_per_group();
    copy_channels(y_channels(item), Channels<F>{{planes, plan_.pitch}, plan_.y_plane}, channels, item.band.rows,
                  g_.out_width);
  }

  /// Hands the epilogue what an item has just written, and so has in its cache: in one run, or one for each channel.
  static void finish(const Epilogue::Finisher& finisher, const Images<T>& out, const Item& item, int64_t channels,
                     int64_t top, int64_t rows, int64_t columns) {
    const int64_t first = out.at(item.image, item.group * channels, top, 0) - out.data, pixels = rows * columns;
    if (pixels == 0) return;
    if (out.channel_stride == 1 || out.channel_stride == pixels) return finisher(first, channels * pixels);
    for (int64_t c = 0; c < channels; ++c) finisher(first + c * out.channel_stride, pixels);
  }

  Planes plan_;
  ConvGeometry g_;
  Images<T> x_, weight_, y_;
  const T* bias_;
  int64_t bias_stride_;
  const Epilogue* epilogue_;  // may be null
  std::byte* scratch_;
  int64_t workers_;
  int64_t start_count_ = 0;
};

/// Computes each NaN of an input gradient again by the definition, which has no gaps.
template <class T>
void redo_nans_of_input_grad(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const Images<const T> dy(call.input(0)), weight(call.input(1));
  const Images<T> dx(call.output());
  parallel_for(g.batch * g.in_channels, grain_for(g.in_pixels()), [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * g.in_pixels(); at < end * g.in_pixels(); ++at) {
      const int64_t plane = at / g.in_pixels(), image = plane / g.in_channels, channel = plane % g.in_channels;
      const int64_t row = at / g.in_width % g.in_height, column = at % g.in_width;
      T& value = *dx.at(image, channel, row, column);
      if (math::is_nan(convert<double>(value)))
        value = convert<T>(plain_input_grad(g, dy, weight, image, channel, row, column));
    }
  });
}

size_t scratch(const Call& call) {
  const Planes plan(call);
  return plan.shared.bytes() + plan.wanted_workers() * plan.own.bytes();
}

void convolve(const Call& call, const Epilogue* epilogue) {
  with_floating(call.output().dtype(), [&]<class T>() {
    if (Convolution<T>(call, epilogue).run()) return;
    redo_nans_of_input_grad<T>(call);
    if (epilogue != nullptr) epilogue->finisher()(0, call.output().numel());
  });
}

void run(const Call& call) { convolve(call, nullptr); }

}  // namespace
}  // namespace cpu

// The groups of a channels-last image would leave the epilogue only short runs.
std::optional<EpiloguePlan> plan_cpu_epilogue(const Call& call) {
  if (pass_of(call) == ConvPass::weight_grad || (geometry_of(call).groups > 1 && !call.output().is_contiguous()))
    return {};
  const auto run = [](const Call& launched, const Epilogue& epilogue) { cpu::convolve(launched, &epilogue); };
  return EpiloguePlan{.name = "direct", .run = run, .scratch = cpu::scratch(call)};
}

Kernel cpu_conv() { return {.name = "direct", .strided = true, .scratch = cpu::scratch, .run = cpu::run}; }

}  // namespace kiln::detail::conv
