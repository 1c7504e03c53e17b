// The host's side of kernels.cuh: its tiles, when it runs, and its launches.
#include <algorithm>

#include "attention/attention.h"
#include "attention/hopper/source.h"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/launch.cuh"
#include "kiln/detail/remembered.h"

namespace kiln::attention::hopper {

// Each is the fastest on an H100 of those that the registers and the shared memory allow. Several small blocks hide
// each other's start and end, so they lead, but for wide heads in a long forward pass, which the L2 cache would limit.
Tiling tiling_for(bool is_grad, int64_t size, int64_t seen_keys) {
  const int terms = static_cast<int>(ceil_div(size, 16) * 16);
  const bool is_long = seen_keys > 1024;
  if (terms > Tiling::box_columns)
    return !is_grad && is_long ? Tiling{false, terms, 2, 128, 3, 1} : Tiling{is_grad, terms, 1, 64, 2, 2};
  if (is_grad) return {true, terms, 1, 64, is_long ? 3 : 2, 3};
  return is_long ? Tiling{false, terms, 1, 128, 2, 3} : Tiling{false, terms, 1, 64, 2, 5};
}

detail::rtc::Source source_of(DType dtype, const Tiling& t) {
  const auto kernel = [&](const char* name, int threads, int blocks, const char* function) {
    return detail::concat("extern \"C\" __global__ void __launch_bounds__(", threads, ", ", blocks, ") ", name,
                          "(const __grid_constant__ Arguments given) {\n  ", function, '<',
                          detail::type_in_source(dtype), ", Tiling{", t.is_grad, ", ", t.size, ", ", t.groups, ", ",
                          t.rows, ", ", t.stages, ", ", t.blocks, "}>(given);\n}\n");
  };
  return {
      .text = "#include \"attention/hopper/kernels.cuh\"\nusing namespace kiln::attention::hopper;\n" +
              kernel("attend", t.groups * Tiling::group_threads, t.blocks, t.is_grad ? "sum_gradients" : "sum_out") +
              (t.is_grad ? kernel("prepare", 4 * Tiling::group_rows, 1, "prepare_queries") : ""),
      .headers = detail::device_headers()};
}

namespace {

Strided strided(const Tensor& x) { return {x.raw_data(), {x.stride(0), x.stride(1), x.stride(2), x.stride(3)}}; }

class HopperLaunch {
 public:
  HopperLaunch(const Call& call, bool is_grad)
      : call_(call),
        query_(call.input(Slot::query)),
        value_(call.input(Slot::value)),
        reach_(call.attrs<Attributes>(), query_.size(2), value_.size(2)),
        tiling_(tiling_for(is_grad, std::max(query_.size(3), value_.size(3)),
                           std::min(value_.size(2), reach_.before + reach_.after))) {}

  /// It also loads the kernels.
  size_t scratch() const {
    functions();
    return tiling_.is_grad ? all_heads() * tiles_of(query_) * sizeof(OfQueries) : 0;
  }

  void run() const {
    Arguments given = arguments();
    void* addresses[] = {&given};
    const auto launch = [&](detail::rtc::Function function, int64_t blocks, int threads, int shared_bytes) {
      const detail::rtc::Grid grid{{static_cast<unsigned>(all_heads() * blocks), 1, 1},
                                   {static_cast<unsigned>(threads), 1, 1},
                                   static_cast<unsigned>(shared_bytes)};
      detail::rtc::launch(function, grid, addresses, call_.stream(), detail::can_start_early(90));
    };
    const Functions loaded = functions();
    if (tiling_.is_grad) launch(loaded.prepare, tiles_of(query_), 4 * Tiling::group_rows, 0);
    launch(loaded.attend, given.blocks_of_head, tiling_.groups * Tiling::group_threads, tiling_.shared_bytes());
  }

 private:
  struct Functions {
    detail::rtc::Function attend, prepare;
  };

  Functions functions() const {
    const std::tuple key(call_.device().index(), query_.dtype(), tiling_.is_grad, tiling_.size, tiling_.rows,
                         tiling_.stages);
    return detail::remembered(key, [&] {
      const detail::rtc::Source source = source_of(query_.dtype(), tiling_);
      const auto load = [&](const char* name) { return detail::rtc::load(source, call_.device(), name); };
      return Functions{load("attend"), tiling_.is_grad ? load("prepare") : detail::rtc::Function()};
    });
  }

  int64_t all_heads() const { return query_.size(0) * query_.size(1); }
  int64_t tiles_of(const Tensor& x) const { return ceil_div(x.size(2), tiling_.groups * Tiling::group_rows); }

  /// A band's keys and values take a small part of the L2 cache. But its longest blocks start only as the band before
  /// ends, so the last must have enough work to keep the GPU busy for as long as those take. Bands are therefore equal,
  /// and have at least twice the blocks that run at once.
  unsigned band_for(int64_t blocks_of_head) const {
    constexpr int64_t band_bytes = 6 << 20, most_for_cache = 32;
    const int64_t head_bytes = 2 * std::max(query_.size(2), value_.size(2)) * (query_.size(3) + value_.size(3));
    const int64_t at_once = int64_t{tiling_.blocks} * detail::gpu::properties(call_.device()).multiprocessors;
    const int64_t wanted =
        std::max(std::clamp<int64_t>(band_bytes / head_bytes, 1, most_for_cache), 2 * at_once / blocks_of_head);
    return static_cast<unsigned>(ceil_div(all_heads(), std::max<int64_t>(all_heads() / wanted, 1)));
  }

  Arguments arguments() const {
    const auto& attributes = call_.attrs<Attributes>();
    const auto side = [](const Tensor& x, int64_t before, int64_t after) {
      return Side{{}, {}, static_cast<int>(x.size(2)), static_cast<int>(before), static_cast<int>(after)};
    };
    Arguments given{};
    given.queries = side(query_, reach_.before, reach_.after);
    given.keys = side(value_, reach_.after, reach_.before);
    given.of_queries = call_.scratch<OfQueries>();
    given.value_size = static_cast<int>(value_.size(3));
    given.heads = static_cast<unsigned>(query_.size(1));
    given.group = static_cast<unsigned>(query_.size(1) / value_.size(1));
    given.all_heads = static_cast<unsigned>(all_heads());
    given.blocks_of_head =
        static_cast<unsigned>(tiling_.is_grad ? 2 * std::max(tiles_of(query_), tiles_of(value_)) : tiles_of(query_));
    given.band = band_for(given.blocks_of_head);
    given.scale = static_cast<float>(attributes.scale);
    given.blind_result = static_cast<float>(attributes.blind_result);
    add_tensors(given);
    return given;
  }

  void add_tensors(Arguments& given) const {
    const auto map_of = [](const Tensor& x, int rows = Tiling::group_rows) {
      return detail::heads_map(x.raw_data(), x.shape().begin(), x.strides().begin(), rows);
    };
    given.queries.tensors[0] = map_of(query_);
    given.queries.results[0] = map_of(call_.output());
    given.keys.tensors[0] = map_of(call_.input(Slot::key), tiling_.rows);
    given.keys.tensors[1] = map_of(value_, tiling_.rows);
    given.log_sum = strided(tiling_.is_grad ? call_.input(Slot::log_sum) : call_.output(1));
    if (!tiling_.is_grad) return;
    given.queries.tensors[1] = map_of(call_.input(Slot::dout));
    given.keys.results[0] = map_of(call_.output(Slot::dkey));
    given.keys.results[1] = map_of(call_.output(Slot::dvalue));
    given.out = strided(call_.input(Slot::out));
    given.dout = strided(call_.input(Slot::dout));
  }

  const Call& call_;
  const Tensor &query_, &value_;
  Reach reach_;
  Tiling tiling_;
};

bool accepts(const Call& call) {
  constexpr int64_t most_rows = 1 << 29;  // so that a row's number and its reach add up in 32 bits
  const auto& attributes = call.attrs<Attributes>();
  const auto is_plain = [](const Tensor& x) {
    for (int dim = 0; x.defined() && dim < 3; ++dim) {
      if (x.size(dim) > 1 && (x.stride(dim) <= 0 || x.size(dim) >= most_rows)) return false;
    }
    return true;
  };
  return detail::gpu::properties(call.device()).compute_capability == 90 && size_of(call.input(0).dtype()) == 2 &&
         !call.has_input(Slot::mask) && !call.has_input(Slot::bias) && !call.has_input(Slot::kept) &&
         !attributes.gives_dscores && attributes.scale > 1e-30 && attributes.scale < 1e30 &&
         matrix_units_accept(call) && std::ranges::all_of(call.inputs(), is_plain) &&
         detail::rtc::why_unavailable().empty();
}

/// Shorter sequences and narrower heads leave most of a tile empty.
bool suits(const Call& call) {
  const Tensor &query = call.input(Slot::query), &value = call.input(Slot::value);
  return std::min(query.size(2), value.size(2)) >= 96 && query.size(3) >= 32;
}

Kernel kernel_of(bool is_grad) {
  return {.name = "hopper",
          .device = DeviceType::cuda,
          .priority = 2,
          .strided = true,
          .accepts = accepts,
          .suits = suits,
          .scratch = [=](const Call& call) { return HopperLaunch(call, is_grad).scratch(); },
          .run = [=](const Call& call) { HopperLaunch(call, is_grad).run(); },
          .may_overlap = true};
}

const Kernel& forward_kernel = add_kernel("attention", kernel_of(false));
const Kernel& grad_kernel = add_kernel("attention_grad", kernel_of(true));

}  // namespace
}  // namespace kiln::attention::hopper
