// The host's side of kernels.cuh: its tiles, when it runs, and its launches.
#include <map>
#include <mutex>

#include "attention/attention.h"
#include "attention/hopper/source.h"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/launch.cuh"

namespace kiln::attention::hopper {

Tiling tiling_for(Role role, int64_t size, int64_t streamed) {
  const int terms = static_cast<int>(ceil_div(size, 16) * 16);
  if (const char* e = getenv(detail::concat("TILING", static_cast<int>(role)).c_str()); e && *e) {  // TUNE
    Tiling t{role, terms};  // TUNE
    sscanf(e, "%d,%d,%d,%d", &t.groups, &t.rows, &t.stages, &t.blocks);  // TUNE
    return t;  // TUNE
  }  // TUNE
  const bool is_wide = terms > Tiling::box_columns;
  if (role == Role::out) return {role, terms, 2, is_wide || streamed <= 512 ? 64 : 128, 2, 2};
  if (role == Role::dquery) return is_wide ? Tiling{role, terms, 1, 64, 2, 2} : Tiling{role, terms, 2, 64, 3, 2};
  return is_wide ? Tiling{role, terms, 1, 64, 2, 2} : Tiling{role, terms, 1, 64, 3, 3};
}

detail::rtc::Source source_of(DType dtype, const Tiling& t) {
  return {.text = detail::concat(
              getenv("SALT") ? getenv("SALT") : "",  // TUNE
              "#include \"attention/hopper/kernels.cuh\"\nusing namespace kiln::attention::hopper;\n",
              "extern \"C\" __global__ void __launch_bounds__(", t.groups * Tiling::group_threads, ", ", t.blocks,
              ") attend(const __grid_constant__ Arguments given) {\n  hopper_attention<", detail::type_in_source(dtype),
              ", Tiling{Role{", static_cast<int>(t.role), "}, ", t.size, ", ", t.groups, ", ", t.rows, ", ", t.stages,
              ", ", t.blocks, "}>(given);\n}\n"),
          .headers = detail::device_headers()};
}

namespace {

Strided strided(const Tensor& x) { return {x.raw_data(), {x.stride(0), x.stride(1), x.stride(2), x.stride(3)}}; }

/// One kernel of a call.
class Launch {
 public:
  Launch(const Call& call, Role role)
      : call_(call),
        query_(call.input(Slot::query)),
        value_(call.input(Slot::value)),
        owns_keys_(role == Role::dkey_dvalue),
        reach_(call.attrs<Attributes>(), query_.size(2), value_.size(2)),
        tiling_(tiling_for(role, std::max(query_.size(3), value_.size(3)), std::min(streamed_length(), reach_.before + reach_.after))) {}

  detail::rtc::Function function() const {
    static constinit std::mutex mutex;
    static auto* const known = new std::map<std::pair<int, std::string>, detail::rtc::Function>;
    const detail::rtc::Source source = source_of(query_.dtype(), tiling_);
    const std::lock_guard lock(mutex);
    detail::rtc::Function& found = (*known)[{call_.device().index(), source.text}];
    if (found.handle == nullptr) found = detail::rtc::load(source, call_.device(), "attend");
    return found;
  }

  void run() const {
    Arguments given = arguments();
    void* addresses[] = {&given};
    const auto tiles = static_cast<unsigned>(ceil_div(given.own_length, tiling_.groups * Tiling::group_rows));
    const detail::rtc::Grid grid{{given.all_heads * tiles, 1, 1},
                                 {static_cast<unsigned>(tiling_.groups * Tiling::group_threads), 1, 1},
                                 static_cast<unsigned>(tiling_.shared_bytes())};
    detail::rtc::launch(function(), grid, addresses, call_.stream(), detail::can_start_early(90));
  }

 private:
  int64_t streamed_length() const { return (owns_keys_ ? query_ : value_).size(2); }

  Arguments arguments() const {
    constexpr int64_t band_bytes = 8 << 20;  // of streamed rows: a small part of the L2 cache
    const auto& attributes = call_.attrs<Attributes>();
    const int64_t all_heads = query_.size(0) * query_.size(1);
    const int64_t head_bytes = 2 * streamed_length() * (query_.size(3) + value_.size(3));
    Arguments given{};
    given.of_queries = call_.scratch<OfQueries>();
    given.own_length = static_cast<int>((owns_keys_ ? value_ : query_).size(2));
    given.streamed_length = static_cast<int>(streamed_length());
    given.value_size = static_cast<int>(value_.size(3));
    given.before = static_cast<int>(owns_keys_ ? reach_.after : reach_.before);
    given.after = static_cast<int>(owns_keys_ ? reach_.before : reach_.after);
    given.heads = static_cast<unsigned>(query_.size(1));
    given.group = static_cast<unsigned>(query_.size(1) / value_.size(1));
    given.all_heads = static_cast<unsigned>(all_heads);
    given.band = static_cast<unsigned>(std::clamp<int64_t>(band_bytes / head_bytes, 1, all_heads));
    if (const char* e = getenv("BAND"); e && *e) given.band = std::clamp<int64_t>(atoll(e) / head_bytes, 1, all_heads);  // TUNE
    given.scale = static_cast<float>(attributes.scale);
    given.blind_result = static_cast<float>(attributes.blind_result);
    add_tensors(given);
    return given;
  }

  void add_tensors(Arguments& given) const {
    const auto map_of = [](const Tensor& x, int rows) {
      return detail::heads_map(x.raw_data(), x.shape().begin(), x.strides().begin(), rows);
    };
    const size_t of_queries[] = {Slot::query, Slot::dout}, of_keys[] = {Slot::key, Slot::value};
    for (int i = 0; i < 2; ++i) {
      if (i < tiling_.owned()) given.own[i] = map_of(call_.input((owns_keys_ ? of_keys : of_queries)[i]), Tiling::group_rows);
      given.streamed[i] = map_of(call_.input((owns_keys_ ? of_queries : of_keys)[i]), tiling_.rows);
      if (i == 0 || owns_keys_) given.results[i] = map_of(call_.output(owns_keys_ ? Slot::dkey + i : 0), Tiling::group_rows);
    }
    given.log_sum = strided(tiling_.role == Role::out ? call_.output(1) : call_.input(Slot::log_sum));
    if (tiling_.role != Role::dquery) return;
    given.out = strided(call_.input(Slot::out));
    given.dout = strided(call_.input(Slot::dout));
  }

  const Call& call_;
  const Tensor &query_, &value_;
  bool owns_keys_;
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
         !attributes.gives_dscores && attributes.scale > 1e-30 && attributes.scale < 1e30 && matrix_units_accept(call) &&
         std::ranges::all_of(call.inputs(), is_plain) && detail::rtc::why_unavailable().empty();
}

/// Shorter sequences and narrower heads leave most of a tile empty.
bool suits(const Call& call) {
  if (const char* e = getenv("HOPPER"); e && *e) return *e == '1';  // TUNE
  const Tensor &query = call.input(Slot::query), &value = call.input(Slot::value);
  return std::min(query.size(2), value.size(2)) >= 128 && query.size(3) > 32;
}

Kernel kernel_of(const std::vector<Role>& roles) {
  const auto scratch = [=](const Call& call) {
    for (const Role role : roles) Launch(call, role).function();
    const Shape& shape = call.input(Slot::query).shape();
    return roles.size() == 1 ? 0 : shape[0] * shape[1] * ceil_div(shape[2], Tiling::group_rows) * sizeof(OfQueries);
  };
  const auto run = [=](const Call& call) {
    for (const Role role : roles) Launch(call, role).run();
  };
  return {.name = "hopper", .device = DeviceType::cuda, .priority = 2, .strided = true, .accepts = accepts, .suits = suits, .scratch = scratch, .run = run, .may_overlap = true};
}

const Kernel& forward_kernel = add_kernel("attention", kernel_of({Role::out}));
const Kernel& grad_kernel = add_kernel("attention_grad", kernel_of({Role::dquery, Role::dkey_dvalue}));

}  // namespace
}  // namespace kiln::attention::hopper
