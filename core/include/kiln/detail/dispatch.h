#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kiln/kernel/op.h"

namespace kiln::detail {

struct ThreadState;

/// The dispatcher's and the compiler's way inside a Call.
struct CallAccess {
  /// A call whose outputs are declared, but have no memory yet.
  static Call infer(const Op& op, TensorList inputs, const Attrs& attrs);
  static Call infer(const ThreadState& thread, const Op& op, TensorList&& inputs, const Attrs& attrs);
  /// A call that something other than a kernel has computed, for the tape.
  static Call finished(const Op& op, TensorList inputs, TensorList outputs) {
    Call call(op, std::move(inputs), {});
    call.outputs_ = std::move(outputs);
    return call;
  }

  /// Chooses an inferred call's kernel, and launches it or gives it to the tracer. Its outputs need memory, or a
  /// tracer.
  static void execute(Call& call);

  /// The attributes as their type and their bytes, and the way back.
  static std::pair<const std::type_info*, std::span<const std::byte>> take_apart(const Attrs& attrs) {
    return {attrs.type_, {attrs.bytes_, attrs.size_}};
  }
  static Attrs put_together(const std::type_info* type, std::span<const std::byte> bytes) {
    Attrs attrs;
    attrs.type_ = type;
    attrs.size_ = bytes.size();
    std::memcpy(attrs.bytes_, bytes.data(), bytes.size());
    return attrs;
  }

  static const Attrs& attrs(const Call& call) { return call.attrs_; }
  static bool is_view(const Call& call) { return call.is_view_; }
  static bool writes_inputs(const Call& call) { return !call.written_.empty(); }
  static TensorList& inputs(Call& call) { return call.inputs_; }
  static TensorList& outputs(Call& call) { return call.outputs_; }
  static Tensor& scratch(Call& call) { return call.scratch_; }
  static const Tensor& scratch(const Call& call) { return call.scratch_; }
  static const Kernel& kernel(const Call& call) { return *call.kernel_; }
  static void set_kernel(Call& call, const Kernel& kernel) { call.kernel_ = &kernel; }

  /// Runs the chosen kernel. Without `tickets` it gets those of the stream.
  static void launch(Call& call, const Stream& stream, unsigned* tickets = nullptr);
};

/// Set by the tape, and called for each finished call with an input that requires a gradient, in grad mode.
void set_tape_hook(void (*record)(const Call&));

/// The kernel for this call: the forced one, else the first that accepts and suits it, else the first that accepts.
const Kernel& choose_kernel(const Call& call);

/// The kernels that this thread forces: an op, and a kernel's name.
using ForcedKernels = std::vector<std::pair<const Op*, std::string>>;
const ForcedKernels& forced_kernels();

/// The record's cost of an inferred call, or the default one.
Cost cost_of(const Call& call);

/// As in "f32 [2, 3], i64 [2]".
std::string describe_inputs(const Call& call);

}  // namespace kiln::detail
