#include "guarded_call.h"

#include <algorithm>
#include <cstring>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/unravel_index.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln::op_check {
namespace {

using detail::CallAccess;
using detail::concat;
using detail::unravel_index;
using Bytes = std::vector<std::byte>;

constexpr size_t alignment = 256;
constexpr size_t front_guard = 1024;
constexpr size_t back_guard = 4096;
constexpr size_t slack = size_t{64} << 10;  // after the last guard, for a whole block that runs past its tensor

constexpr std::byte poisoned_byte{0xFF};
// Finite in every dtype, and so small that adding a value to it changes it.
constexpr std::byte unwritten_byte{0x3C};

std::byte pattern_of(bool poisoned, std::byte otherwise = {}) { return poisoned ? poisoned_byte : otherwise; }

Tensor allocate(size_t bytes, Device device) {
  return empty({static_cast<int64_t>(bytes + slack)}, {DType::u8, device});
}

/// A tensor with storage of its own inside `memory`. An empty one points there too, so that reading it is seen.
Tensor borrowed(const Layout& layout, const Tensor& memory, size_t start) {
  auto storage = std::make_shared<detail::Storage>(layout.device, std::max<size_t>(reach_of(layout), 1));
  storage->borrow(detail::impl_of(memory).storage, start);
  return detail::make_tensor(layout, std::move(storage));
}

void upload(const Tensor& memory, const Bytes& image) {
  if (memory.device().is_cuda())
    return detail::gpu::copy_to_device(memory.raw_data(), image.data(), image.size(), Stream::current(memory.device()));
  std::memcpy(memory.raw_data(), image.data(), image.size());
}

Bytes download(const Tensor& memory, size_t start, size_t count) {
  const std::byte* const from = detail::storage_of(memory).data() + start;
  if (memory.device().is_cpu()) return {from, from + count};
  Bytes image(count);
  detail::gpu::copy_to_host(image.data(), from, count, Stream::current(memory.device()));
  return image;
}

/// How many elements of output `i` hold each run's pattern, and the first of them.
std::optional<std::string> find_unwritten(const Tensor& clean, const Tensor& poisoned, size_t i) {
  const size_t size = size_of(clean.dtype());
  const auto holds = [&](const Tensor& tensor, int64_t element, std::byte pattern) {
    const std::byte* const bytes = detail::storage_of(tensor).data() + element * size;
    return std::count(bytes, bytes + size, pattern) == static_cast<int64_t>(size);
  };
  int64_t first = 0, count = 0;
  for (int64_t element = 0; element < clean.numel(); ++element) {
    if (holds(clean, element, unwritten_byte) && holds(poisoned, element, poisoned_byte) && count++ == 0)
      first = element;
  }
  if (count == 0) return {};
  return concat(count, " of the ", clean.numel(), " elements of output ", i, " were not written, the first at ",
                unravel_index(first, clean.shape()));
}

}  // namespace

std::optional<Call> try_infer(const Op& op, const TensorList& inputs, const Attrs& attrs) {
  try {
    return CallAccess::infer(op, inputs, attrs);
  } catch (const Error&) {
    return {};
  }
}

bool has_work(const Call& call) {
  if (CallAccess::is_view(call)) return false;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.writes(i) && call.input(i).numel() > 0) return true;
  }
  return std::ranges::any_of(call.outputs(), &Tensor::numel);
}

bool would_run(const Kernel& kernel, const Call& call) {
  if (kernel.device != call.device().type() || !has_work(call)) return false;
  if (call.device().is_cuda()) detail::gpu::activate(call.device());
  return kernel.accepts == nullptr || kernel.accepts(call);
}

GuardedCall::GuardedCall(Call call, const Kernel& kernel, TensorList values)
    : call_(std::move(call)), values_(std::move(values)) {
  CallAccess::set_kernel(call_, kernel);
  const auto as_kernel_gets = [&](Layout layout) {
    const bool is_staged = !kernel.strided && !detail::make_tensor(layout, nullptr).is_contiguous();
    return is_staged ? Layout{layout.shape, contiguous_strides(layout.shape), 0, layout.dtype, layout.device} : layout;
  };
  // An overrun damages the regions after its own, so the likeliest culprits come last, and the first damage is blamed.
  reserve(Role::tickets, 0, {{Call::ticket_count}, {1}, 0, DType::i32, call_.device()});
  for (size_t i = 0; i < call_.inputs().size(); ++i) {
    if (call_.has_input(i)) reserve(Role::input, i, as_kernel_gets(detail::impl_of(call_.input(i))));
  }
  for (size_t i = 0; i < call_.outputs().size(); ++i)
    reserve(Role::output, i, as_kernel_gets(detail::impl_of(call_.output(i))));
  bind_memory();

  const size_t scratch = kernel.scratch == nullptr ? 0 : kernel.scratch(call_);
  if (scratch == 0) return;
  // Apart from the arena, because a library's workspace is too large to copy about.
  scratch_memory_ = allocate(front_guard + scratch + back_guard, call_.device());
  CallAccess::scratch(call_) =
      borrowed({{static_cast<int64_t>(scratch)}, {1}, 0, DType::u8, call_.device()}, scratch_memory_, front_guard);
}

void GuardedCall::reserve(Role role, size_t index, const Layout& layout) {
  size_t& bytes = arena_of(layout.device).bytes;
  regions_.push_back({role, index, layout, bytes + front_guard});
  bytes += ceil_div(front_guard + reach_of(layout) + back_guard, alignment) * alignment;
}

void GuardedCall::bind_memory() {
  for (const Region& region : regions_) {
    Arena& arena = arena_of(region.layout.device);
    if (!arena.memory.defined()) arena.memory = allocate(arena.bytes, region.layout.device);
    const Tensor tensor = borrowed(region.layout, arena.memory, region.start);
    switch (region.role) {
      case Role::input: CallAccess::inputs(call_)[region.index] = tensor; break;
      case Role::output: CallAccess::outputs(call_)[region.index] = tensor; break;
      case Role::tickets: tickets_ = static_cast<unsigned*>(tensor.raw_data());
    }
  }
}

void GuardedCall::prepare(const Region& region, const Poison& poison, std::byte* image) const {
  std::byte* const base = image + region.start;
  std::byte pattern{};
  if (region.role == Role::input) pattern = pattern_of(poison.surroundings);
  if (region.role == Role::output) pattern = pattern_of(poison.outputs, unwritten_byte);
  std::fill(base - front_guard, base + reach_of(region.layout) + back_guard, pattern);
  if (region.role == Role::input) write_bits(region.layout, base, values_[region.index]);
}

// `before` already holds what the kernel was allowed to write, so any difference is damage.
std::optional<Flaw> GuardedCall::find_damage(const Region& region, const std::byte* before,
                                             const std::byte* after) const {
  const Layout& layout = region.layout;
  before += region.start;
  after += region.start;
  const size_t reach = reach_of(layout);
  if (std::memcmp(before - front_guard, after - front_guard, front_guard + reach + back_guard) == 0) return {};
  const auto size = static_cast<int64_t>(size_of(layout.dtype));
  const int64_t byte =
      std::mismatch(before - front_guard, before + reach + back_guard, after - front_guard).first - before;
  const int64_t element = (byte < 0 ? byte - size + 1 : byte) / size - layout.offset;

  if (region.role == Role::tickets && element >= 0 && element < Call::ticket_count)
    return Flaw{Fault::tickets_left, concat("ticket ", element, " is not 0 again, so the next launch would miscount")};
  if (region.role == Role::input) {
    const Tensor was = read_bits(layout, before), is = read_bits(layout, after);
    if (const auto change = change_between({.inputs = {was}}, {.inputs = {is}})) {
      return Flaw{Fault::modified_input, concat("input ", region.index, " changed without `will_write`: its element ",
                                                change->substr(change->find("at ")))};
    }
  }
  const std::string name = region.role == Role::tickets ? "the tickets"
                           : region.role == Role::input ? concat("input ", region.index)
                                                        : concat("output ", region.index);
  const char* const place = element < 0                           ? "before the start of "
                            : byte >= static_cast<int64_t>(reach) ? "past the end of "
                                                                  : "between the elements of ";
  return Flaw{Fault::writes_outside, concat("wrote ", place, name, ", first at element ", element, "; it has ",
                                            layout.shape.numel(), " elements with strides ", layout.strides)};
}

std::optional<Flaw> GuardedCall::find_scratch_damage(std::byte pattern) const {
  const size_t bytes = call_.scratch_bytes();
  const auto is_intact = [&](size_t start, size_t count) {
    return download(scratch_memory_, start, count) == Bytes(count, pattern);
  };
  if (!is_intact(front_guard + bytes, back_guard))
    return Flaw{Fault::writes_outside, concat("wrote past the end of its ", bytes, " bytes of scratch")};
  if (!is_intact(0, front_guard)) return Flaw{Fault::writes_outside, "wrote before the start of its scratch"};
  return {};
}

Outcome GuardedCall::run(const Poison& poison) {
  Bytes before[2], after[2];
  const auto side = [](const Region& region) { return region.layout.device.is_cuda() ? 1 : 0; };
  for (const int i : {0, 1}) before[i].resize(arenas_[i].bytes);
  for (const Region& region : regions_) prepare(region, poison, before[side(region)].data());
  for (const int i : {0, 1}) {
    if (arenas_[i].bytes > 0) upload(arenas_[i].memory, before[i]);
  }
  if (scratch_memory_.defined()) scratch_memory_.fill_(std::to_integer<int>(pattern_of(poison.scratch)));

  CallAccess::launch(call_, Stream::current(call_.device()), tickets_);

  for (const int i : {1, 0}) {  // the GPU's first, which waits for the kernel
    if (arenas_[i].bytes > 0) after[i] = download(arenas_[i].memory, 0, arenas_[i].bytes);
  }
  Outcome outcome{{TensorList(call_.outputs().size()), TensorList(call_.inputs().size())}, {}};
  if (scratch_memory_.defined()) outcome.flaw = find_scratch_damage(pattern_of(poison.scratch));
  for (const Region& region : regions_) {
    std::byte* const expected = before[side(region)].data();
    const std::byte* const found = after[side(region)].data();
    if (region.role == Role::output || (region.role == Role::input && call_.writes(region.index))) {
      TensorList& list = region.role == Role::output ? outcome.effects.outputs : outcome.effects.inputs;
      list[region.index] = read_bits(region.layout, found + region.start);
      write_bits(region.layout, expected + region.start, list[region.index]);
    }
    if (!outcome.flaw) outcome.flaw = find_damage(region, expected, found);
  }
  return outcome;
}

Outcome GuardedCall::run_once() { return run({.outputs = true, .scratch = true, .surroundings = true}); }

Outcome GuardedCall::examine() {
  Outcome clean = run({});
  if (clean.flaw) return clean;
  Outcome poisoned = run_once();
  if (poisoned.flaw) return poisoned;
  if (const auto change = change_between(clean.effects, poisoned.effects))
    clean.flaw = explain(clean.effects, poisoned.effects, *change);
  return clean;
}

Flaw GuardedCall::explain(const Effects& clean, const Effects& poisoned, const std::string& change) {
  for (size_t i = 0; i < clean.outputs.size(); ++i) {
    if (const auto text = find_unwritten(clean.outputs[i], poisoned.outputs[i], i))
      return {Fault::unwritten_output, *text};
  }
  const struct {
    Poison poison;
    Fault fault;
    const char* cause;
  } suspects[] = {
      {{}, Fault::not_repeatable, "the same call gives other bits"},
      {{.outputs = true}, Fault::reads_uninitialized, "the result depends on what the outputs held, as with +="},
      {{.scratch = true}, Fault::reads_uninitialized, "the result depends on what the scratch memory held"},
      {{.surroundings = true}, Fault::reads_outside, "the result depends on memory outside the inputs"},
  };
  for (const auto& [poison, fault, cause] : suspects) {
    const auto text = change_between(clean, run(poison).effects);
    // A race need not show on every run, so the poison is blamed only if it does the same again.
    if (text && (fault == Fault::not_repeatable || text == change_between(clean, run(poison).effects)))
      return {fault, concat(cause, ": ", *text)};
  }
  return {Fault::not_repeatable, concat(suspects[0].cause, ": ", change)};
}

}  // namespace kiln::op_check
