#include "sandbox.h"

#include <cstring>
#include <ranges>

#include "effects.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"

namespace kiln::checking {
namespace {

using detail::CallAccess;

constexpr size_t front_guard = 1024;
constexpr size_t back_guard = 4096;
constexpr size_t room_behind = size_t{64} << 10;  // after the guard, for a whole block that runs past its tensor
constexpr size_t bytes_between_releases = size_t{64} << 20;
constexpr std::byte poisoned_byte{0xFF};

/// It runs no op, since it is called from within one.
void fill_bytes(const detail::Storage& memory, size_t start, size_t count, std::byte value) {
  if (memory.device().is_cpu()) {
    std::memset(memory.data() + start, std::to_integer<int>(value), count);
    return;
  }
  size_t filled = std::min(count, size_t{64} << 10);
  upload(memory, start, Bytes(filled, value));
  for (; filled < count; filled *= 2)
    detail::copy_bytes(memory, start + filled, memory, start, std::min(filled, count - filled));
}

/// The place of the first byte that differs, or -1.
int64_t first_other_byte(const Bytes& found, const Bytes& wanted) {
  if (std::memcmp(found.data(), wanted.data(), wanted.size()) == 0) return -1;
  return std::ranges::mismatch(found, wanted).in1 - found.begin();
}

}  // namespace

std::string BufferLabel::footnote() const {
  return name.empty() || origin.empty() || origin.starts_with(name) ? "" : concat('\n', name, " is ", origin);
}

/// Labels what each kernel writes, and launches it with the sandbox's tickets.
class Sandbox::Launches final : public detail::LaunchObserver {
 public:
  explicit Launches(Sandbox& sandbox) : LaunchObserver(Interest::values), sandbox_(sandbox) {}

  void observe(const detail::Launch& launch, const std::function<void()>& /*run*/) override {
    Call call = launch.call;
    const std::string of_op = " of " + call.op().name();
    for (size_t i = 0; i < call.outputs().size(); ++i)
      sandbox_.set_origin(call.output(i), "output " + std::to_string(i) + of_op);
    sandbox_.set_origin(CallAccess::scratch(call),
                        "the " + std::to_string(call.scratch_bytes()) + " bytes of scratch" + of_op);
    CallAccess::launch(call, launch.stream, sandbox_.tickets_on(call.device()));
  }

 private:
  Sandbox& sandbox_;
};

void Sandbox::watch(const std::function<void()>& body) {
  const detail::MemorySourceScope source(this);
  Launches launches(*this);
  body();
}

Sandbox::Buffer& Sandbox::add_buffer(const Layout& layout, size_t bytes) {
  if (bytes_since_release_ > bytes_between_releases) release_unused();
  // An offset that overflows 32 bits points as far before its tensor as that is long. It finds room there.
  const size_t start = front_guard + (bytes > INT32_MAX ? bytes / front_guard * front_guard : 0);
  const auto memory = std::make_shared<detail::Storage>(layout.device, start + bytes + back_guard + room_behind);
  const detail::MemorySourceScope allocator(nullptr);
  memory->allocate();
  bytes_since_release_ += memory->bytes();
  held_.push_back(buffers_.size());
  return buffers_.emplace_back(Buffer{{}, layout, bytes, memory, start});
}

void Sandbox::release_unused() {
  std::erase_if(held_, [&](size_t i) {
    Buffer& buffer = buffers_[i];
    if (buffer.memory.use_count() > 1 || !buffer.image.empty()) return false;
    inspect_guards(buffer);
    buffer.memory.reset();
    return true;
  });
  bytes_since_release_ = 0;
}

void Sandbox::provide(detail::Storage& storage) {
  const int spot = 2 * static_cast<int>(buffers_.size());
  const size_t bytes = storage.bytes();
  Buffer& buffer = add_buffer({{static_cast<int64_t>(bytes)}, {1}, 0, DType::u8, storage.device()}, bytes);
  // Small in every floating dtype, and unlike a neighbour's, so that a copy that runs past both ends is seen.
  buffer.guard = poison_.covers(spot + 1) ? poisoned_byte : static_cast<std::byte>(0x30 + spot % 13);
  fill_bytes(*buffer.memory, buffer.start - front_guard, front_guard, buffer.guard);
  fill_bytes(*buffer.memory, buffer.start, bytes, poison_.covers(spot) ? poisoned_byte : std::byte{});
  fill_bytes(*buffer.memory, buffer.start + bytes, back_guard, buffer.guard);
  storage.borrow(buffer.memory, buffer.start);
}

Tensor Sandbox::place(const Tensor& values, Placement placement, Device device, std::string name, bool is_writable) {
  const bool is_poisoned = poison_.covers(2 * static_cast<int>(buffers_.size()) + 1);
  const Layout layout = layout_for(values, placement, device);
  Buffer& buffer = add_buffer(layout, reach_of(layout));
  buffer.label.name = std::move(name);
  buffer.is_writable = is_writable;
  buffer.image.assign(front_guard + buffer.bytes + back_guard, is_poisoned ? poisoned_byte : std::byte{});
  write_bits(layout, buffer.image.data() + front_guard, values);
  upload(*buffer.memory, buffer.start - front_guard, buffer.image);
  // An empty tensor points there too, so that reading it is seen.
  auto storage = std::make_shared<detail::Storage>(device, std::max<size_t>(buffer.bytes, 1));
  storage->borrow(buffer.memory, buffer.start);
  return detail::make_tensor(layout, std::move(storage));
}

unsigned* Sandbox::tickets_on(Device device) {
  auto found = std::ranges::find(tickets_, device, &Tensor::device);
  if (found == tickets_.end()) {
    const detail::MemorySourceScope allocator(nullptr);
    const Tensor counters = empty({Call::ticket_count}, {DType::i32});
    fill_bytes(detail::storage_of(counters), 0, counters.nbytes(), {});
    found = tickets_.insert(found, place(counters, Placement::plain, device, "the tickets"));
    buffers_.back().is_tickets = true;
  }
  return reinterpret_cast<unsigned*>(detail::storage_of(*found).data());
}

Sandbox::Buffer* Sandbox::buffer_of(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return nullptr;
  for (const size_t i : held_ | std::views::reverse) {
    Buffer& buffer = buffers_[i];
    if (buffer.memory->data() + buffer.start != detail::storage_of(tensor).data()) continue;
    if (buffer.image.empty() && tensor.nbytes() == buffer.bytes) buffer.layout = detail::impl_of(tensor);
    return &buffer;
  }
  return nullptr;
}

void Sandbox::set_name(const Tensor& tensor, std::string name) {
  Buffer* const buffer = buffer_of(tensor);
  if (buffer != nullptr && buffer->label.name.empty()) buffer->label.name = std::move(name);
}

void Sandbox::set_origin(const Tensor& tensor, std::string origin) {
  Buffer* const buffer = buffer_of(tensor);
  if (buffer != nullptr && buffer->image.empty() && buffer->label.origin.empty())
    buffer->label.origin = std::move(origin);
}

std::vector<BufferLabel> Sandbox::labels() const {
  std::vector<BufferLabel> list;
  list.reserve(buffers_.size());
  for (const Buffer& buffer : buffers_) list.push_back(buffer.label);
  return list;
}

void Sandbox::add_overrun(Buffer& buffer, int64_t byte) {
  if (std::exchange(buffer.is_damaged, true)) return;
  const Layout& layout = buffer.layout;
  const auto size = static_cast<int64_t>(size_of(layout.dtype));
  const int64_t element = (byte < 0 ? byte - size + 1 : byte) / size - layout.offset;
  const char* const where = element < 0                                  ? "before the start of "
                            : byte >= static_cast<int64_t>(buffer.bytes) ? "past the end of "
                                                                         : "between the elements of ";
  flaws_.push_back({Fault::writes_outside,
                    concat(is_in_backward_ ? "backward wrote " : "wrote ", where, buffer.label.title(),
                           ", first at element ", element, "; it has ", layout.shape.numel(), " elements with strides ",
                           layout.strides, buffer.label.footnote()),
                    buffer.label.name, is_in_backward_});
}

void Sandbox::inspect_guards(Buffer& buffer) {
  const auto check = [&](int64_t from, size_t count) {
    const Bytes found = download(*buffer.memory, buffer.start + from, count);
    if (const int64_t at = first_other_byte(found, Bytes(count, buffer.guard)); at >= 0) add_overrun(buffer, from + at);
  };
  check(static_cast<int64_t>(buffer.bytes), back_guard);
  check(-static_cast<int64_t>(front_guard), front_guard);
}

void Sandbox::inspect_placed(Buffer& buffer) {
  Bytes found = download(*buffer.memory, buffer.start - front_guard, buffer.image.size());
  if (first_other_byte(found, buffer.image) < 0) return;
  std::byte* const expected = buffer.image.data() + front_guard;
  const Result was({}, read_bits(buffer.layout, expected)), is({}, read_bits(buffer.layout, &found[front_guard]));
  const std::optional<Change> change = change_between(was, is, Sameness::bits);
  if (change && buffer.is_tickets) {
    flaws_.push_back({Fault::tickets_left,
                      concat("ticket ", change->places[0], " is not 0 again, so the next launch would miscount"),
                      {},
                      is_in_backward_});
  } else if (change && !buffer.is_writable) {
    flaws_.push_back({Fault::modified_input,
                      concat(buffer.label.name, is_in_backward_ ? " changed in backward" : " changed", ": its element ",
                             change->text),
                      buffer.label.name, is_in_backward_});
  }
  write_bits(buffer.layout, expected, is.tensor);  // so that any other difference is outside the elements
  if (const int64_t at = first_other_byte(found, buffer.image); at >= 0)
    add_overrun(buffer, at - static_cast<int64_t>(front_guard));
  buffer.image = std::move(found);
}

void Sandbox::begin_backward() {
  inspect();
  is_in_backward_ = true;
}

std::vector<Flaw> Sandbox::inspect() {
  for (const size_t i : held_) buffers_[i].image.empty() ? inspect_guards(buffers_[i]) : inspect_placed(buffers_[i]);
  return flaws_;
}

}  // namespace kiln::checking
