#pragma once

#include <optional>
#include <string>
#include <vector>

#include "effects.h"
#include "kiln/check_op.h"
#include "placement.h"

namespace kiln::op_check {

using Fault = CheckOpReport::Fault;

struct Flaw {
  Fault fault;
  std::string message;
};

struct Outcome {
  Effects effects;
  std::optional<Flaw> flaw;
};

/// The inferred call, unless inference refuses these inputs.
std::optional<Call> try_infer(const Op& op, const TensorList& inputs, const Attrs& attrs);
/// Whether the dispatcher would launch a kernel for this call.
bool has_work(const Call& call);
/// Whether this kernel would be launched, if it were forced.
bool would_run(const Kernel& kernel, const Call& call);

/// One kernel's call on memory of the check's own, in which each operand lies between guard bytes. What a faulty kernel
/// does near its operands is seen there, and harms nothing.
class GuardedCall {
 public:
  /// `call` was inferred from stand-ins for `values`, which are on the CPU.
  GuardedCall(Call call, const Kernel& kernel, TensorList values);

  /// Runs once, with NaN in all the memory that a kernel must not read.
  Outcome run_once();
  /// Runs with two patterns in that memory and, if the results differ, finds out why.
  Outcome examine();

 private:
  /// Which memory holds 0xFF bytes: NaN, or -1. The rest holds harmless values.
  struct Poison {
    bool outputs = false, scratch = false, surroundings = false;
  };

  enum class Role { input, output, tickets };

  struct Region {
    Role role;
    size_t index;
    Layout layout;
    size_t start;  // in its arena
  };

  /// The regions on one device, which move to and from it in one copy.
  struct Arena {
    size_t bytes = 0;
    Tensor memory;
  };

  Arena& arena_of(Device device) { return arenas_[device.is_cuda() ? 1 : 0]; }
  void reserve(Role role, size_t index, const Layout& layout);
  void bind_memory();

  Outcome run(const Poison& poison);
  void prepare(const Region& region, const Poison& poison, std::byte* image) const;
  std::optional<Flaw> find_damage(const Region& region, const std::byte* before, const std::byte* after) const;
  std::optional<Flaw> find_scratch_damage(std::byte pattern) const;
  Flaw explain(const Effects& clean, const Effects& poisoned, const std::string& change);

  Call call_;
  TensorList values_;
  std::vector<Region> regions_;
  Arena arenas_[2];  // two, since an output may be on another device
  Tensor scratch_memory_;
  unsigned* tickets_ = nullptr;
};

}  // namespace kiln::op_check
