#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "kiln/kernel/call.h"
#include "kiln/kernel/philox.h"

namespace kiln::detail {

/// Compiles the backward rules of the tape entries that one call of a compiled function left behind.
class RuleCompiler {
 public:
  virtual ~RuleCompiler() = default;
  virtual void run(const std::function<void()>& rules) = 0;
};

/// Stands in the dispatcher's way. Calls are then inferred and listed, but not run.
class Tracer {
 public:
  virtual ~Tracer() = default;

  /// New storage, which gets its memory later.
  virtual void adopt(const std::shared_ptr<Storage>& storage) = 0;
  /// Takes an inferred call before its kernel is chosen, or returns false to get it through `add`.
  virtual bool defer(const Call& /*call*/) { return false; }
  /// A call that is ready to launch.
  virtual void add(const Call& /*call*/) {}
  virtual Draw next_draw(Device device) = 0;

  /// How many references to this storage are the tracer's own, and so would not exist in an eager step.
  virtual long references_to(const Storage& /*storage*/) const { return 0; }
  virtual Tensor read_grad(const Tensor& leaf);
  virtual void write_grad(const Tensor& leaf, const Tensor& gradient);
  /// A tensor that the step made from numbers on the host, and which has its values already.
  virtual void add_constant(const Tensor& /*tensor*/) {}
  /// Runs `undo` if the step fails, for host state that must stay in step with a tensor.
  virtual void on_failure(const std::function<void()>& /*undo*/) {}
  /// A recorded write is about to give this tensor another place on the tape.
  virtual void note_new_history(const Tensor& /*tensor*/) {}
  /// What the tape entries of this trace carry.
  const std::shared_ptr<RuleCompiler>& rule_compiler() const { return rule_compiler_; }

  /// Whether this is an `ExportTracer`.
  bool is_export() const { return is_export_; }

  // The rest is for a fixed step, whose host code later calls skip: see `fixed_tracer`.

  bool is_fixed() const { return is_fixed_; }
  /// The step used this tensor. If it comes from outside, the plan holds only while its layout, storage, hooks and
  /// `requires_grad` stay as they are.
  virtual void observe(const Tensor& /*tensor*/) {}
  /// The plan holds only while `holds` returns true. It must own whatever it reads.
  virtual void guard(const std::function<bool()>& /*holds*/) {}

 protected:
  std::shared_ptr<RuleCompiler> rule_compiler_;
  bool is_fixed_ = false;
  bool is_export_ = false;
};

/// Writes down a model that must also serve other sizes. It gets the calls that make views or empty tensors too. A
/// function that picks its ops by sizes or strides must, under this tracer, pick those that serve any.
class ExportTracer : public Tracer {
 public:
  ExportTracer() { is_export_ = true; }

  virtual void add_views(const Call& call) = 0;
  /// The next view is a slice between these bounds, as they were before they were held to the dimension's size.
  virtual void note_bounds(int64_t start, int64_t stop) = 0;
  /// The op that stands for a function whose own ops would follow its sizes: see exporter/src/whole_ops.cpp.
  virtual const Op& whole_op(std::string_view function) = 0;
  /// Throws, because `function` needs the values of tensors.
  [[noreturn]] virtual void forbid(const char* function) = 0;
};

/// This thread's tracer, or null.
Tracer* current_tracer();
/// The same, but null too unless it traces a fixed step.
Tracer* fixed_tracer();
/// The same, but null too unless it exports a model.
ExportTracer* export_tracer();
inline bool is_exporting() { return export_tracer() != nullptr; }

/// Sets this thread's tracer until the scope ends. With null, ops run for real in the middle of a trace, as making
/// an optimizer's state needs.
class TracerScope {
 public:
  explicit TracerScope(Tracer* tracer);
  ~TracerScope();
  TracerScope(const TracerScope&) = delete;
  TracerScope& operator=(const TracerScope&) = delete;

 private:
  Tracer* previous_;
};

/// An error in `function`'s name inside a compiled step: for what needs the values of tensors.
void forbid_in_trace(const char* function);
/// An error inside a fixed step: for a change on the host, which later calls would not repeat.
void forbid_if_fixed(const char* function);

/// Moves the random sequence on by `count` draws, and returns where it stood.
RandomState take_draws(uint64_t count);

}  // namespace kiln::detail
