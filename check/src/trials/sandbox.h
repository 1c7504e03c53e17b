#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kiln/check_op.h"
#include "kiln/detail/memory_source.h"
#include "placement.h"

namespace kiln::checking {

using Fault = CheckOpReport::Fault;

/// A mistake that one case has shown.
struct Flaw {
  Fault fault;
  std::string message;
  std::string operand = {};
  bool is_in_backward = false;
};

/// Which of a sandbox's memory starts as 0xFF bytes, which are NaN or -1. The rest holds zeros, or other harmless
/// values. Buffers count in the order of their allocation, and buffer i has two spots: 2i is its inside, and 2i + 1 is
/// what surrounds it.
struct Poison {
  int spots = 0;  // so many, from the first
  std::vector<int> spared = {};

  static Poison everywhere() { return {INT_MAX}; }
  bool covers(int spot) const { return spot < spots && std::ranges::count(spared, spot) == 0; }
};

/// What reports say of a buffer.
struct BufferLabel {
  std::string name = {};    // if it is an operand, such as "the gradient of weight"
  std::string origin = {};  // such as "output 0 of softmax_grad"

  std::string title() const { return !name.empty() ? name : !origin.empty() ? origin : "a temporary buffer"; }
  /// A further line for a message, if there is more to say than the title.
  std::string footnote() const;
};

/// Memory in which each buffer lies between guard bytes. What a faulty kernel does near its operands is seen there, and
/// harms nothing.
class Sandbox final : public detail::MemorySource {
 public:
  explicit Sandbox(Poison poison = {}) : poison_(std::move(poison)) {}

  /// A copy of a CPU tensor. Unless it `is_writable`, a change to it is a flaw.
  Tensor place(const Tensor& values, Placement placement, Device device, std::string name, bool is_writable = false);
  /// Runs `body` with all that it allocates in the sandbox: outputs, scratch memory and tickets.
  void watch(const std::function<void()>& body);

  /// Label the buffer that a tensor lies in, if that is the sandbox's and has no such label yet.
  void set_name(const Tensor& tensor, std::string name);
  void set_origin(const Tensor& tensor, std::string origin);
  std::vector<BufferLabel> labels() const;

  /// Blames the backward pass for all later damage.
  void begin_backward();
  /// All the damage so far.
  std::vector<Flaw> inspect();

 private:
  class Launches;

  struct Buffer {
    BufferLabel label;
    Layout layout;
    size_t bytes;
    std::shared_ptr<detail::Storage> memory = {};  // null once it is released
    size_t start = 0;                              // in that
    std::byte guard = {};
    Bytes image = {};  // of a placed tensor: what it and its guards should hold
    bool is_writable = false, is_tickets = false, is_damaged = false;
  };

  void provide(detail::Storage& storage) override;
  Buffer& add_buffer(const Layout& layout, size_t bytes);
  Buffer* buffer_of(const Tensor& tensor);
  unsigned* tickets_on(Device device);
  void release_unused();

  void inspect_placed(Buffer& buffer);
  void inspect_guards(Buffer& buffer);
  void add_overrun(Buffer& buffer, int64_t byte);

  Poison poison_;
  std::vector<Buffer> buffers_;
  std::vector<size_t> held_;  // the buffers that have memory
  size_t bytes_since_release_ = 0;
  TensorList tickets_;
  bool is_in_backward_ = false;
  std::vector<Flaw> flaws_;
};

}  // namespace kiln::checking
