// The one path of every call: infer, allocate, choose a kernel, launch, record on the tape.
//
// Read it from `Op::operator()`, near the end: that calls `CallAccess::infer` and then `complete`, which calls
// `execute` and that `submit`. A thread has a tracer only inside a compiled step, where calls are written down to run
// later, and an observer only under a tool such as the profiler. On a first reading, take both to be absent.
#include "kiln/detail/dispatch.h"

#include <algorithm>
#include <utility>

#include "error_context.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/recycling.h"
#include "kiln/detail/registry.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "spares.h"
#include "thread_state.h"

namespace kiln {
namespace {

using detail::CallAccess;
using detail::fail_in;
using detail::impl_of;
using detail::ThreadState;

/// Records a call on the tape. The tape is in the layer above this one, which sets the pointer when it is loaded.
void (*tape_hook)(const Call&) = nullptr;

/// Runs `body`, and puts the op's name in front of any error.
template <class Body>
decltype(auto) in_op(const Op& op, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    detail::rethrow_in_context(op.name(), error);
  }
}

bool is_tracked(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

bool is_recorded(const ThreadState& thread, const Call& call) {
  return thread.grad_enabled && std::ranges::any_of(call.inputs(), is_tracked);
}

/// Marks the thread as inside a kernel. Code there may take a tensor's address without the checks that other code gets,
/// since a kernel writes only what its call declares.
class InKernel {
 public:
  explicit InKernel(ThreadState& thread) : flag_(thread.is_in_kernel), was_on_(std::exchange(flag_, true)) {}
  ~InKernel() { flag_ = was_on_; }
  InKernel(const InKernel&) = delete;
  InKernel& operator=(const InKernel&) = delete;

 private:
  bool& flag_;
  bool was_on_;
};

[[gnu::noinline]] void check_writable(const Tensor& target) {
  require(
      !is_grad_enabled() || !target.requires_grad(),
      "the tape cannot record this write into a tensor that requires a gradient. Make a new tensor, or write inside "
      "NoGrad");
  for (int dim = 0; dim < target.rank(); ++dim) {
    require(target.strides()[dim] != 0 || target.shape()[dim] <= 1 || target.numel() == 0,
            "cannot write into an expanded tensor: dimension ", dim, " of ", target.shape(), " repeats one element");
  }
  require(!detail::storage_of(target).is_foreign() || !detail::repeats_elements(target),
          "cannot write into a tensor whose elements overlap: its shape is ", target.shape(), " and its strides are ",
          target.strides());
}

[[gnu::noinline]] void check_gradient_is_not_lost(const Call& call) {
  require(!is_recorded(detail::this_thread(), call),
          "writing in place would lose the gradient of an input that requires one. Make a new tensor, detach the "
          "input, or write inside NoGrad");
}

/// Whether an elementwise kernel could overwrite part of `input` before it has read it. Two storages can hold the same
/// bytes if one is borrowed.
bool is_overwritten_early(const Tensor& input, const Tensor& out) {
  const detail::TensorImpl &read = impl_of(input), &written = impl_of(out);
  if (read.storage == written.storage) {
    if (static_cast<const detail::Layout&>(read) == written) return false;
  } else if (read.storage->data() == nullptr || written.storage->data() == nullptr) {
    return false;
  } else if (!read.storage->is_shared() && !written.storage->is_shared()) {
    return false;
  }
  const auto begin_of = [](const detail::TensorImpl& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.storage->data()) + tensor.offset * size_of(tensor.dtype);
  };
  return begin_of(read) < begin_of(written) + detail::span_bytes(written) &&
         begin_of(written) < begin_of(read) + detail::span_bytes(read);
}

bool is_exported(const ThreadState& thread) { return thread.tracer != nullptr && thread.tracer->is_export(); }

bool has_work(const Call& call) {
  if (std::ranges::any_of(call.outputs(), [](const Tensor& out) { return out.numel() > 0; })) return true;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.writes(i) && call.input(i).numel() > 0) return true;
  }
  return false;
}

template <class Visit>
void for_each_operand(const Call& call, const Visit& visit) {
  for (const TensorList* list : {&call.inputs(), &call.outputs()}) {
    for (const Tensor& tensor : *list) {
      if (tensor.defined()) visit(tensor);
    }
  }
}

[[gnu::noinline]] void add_scratch(Call& call) {
  const size_t bytes = in_op(call.op(), [&] { return CallAccess::kernel(call).scratch(call); });
  if (bytes > 0) CallAccess::scratch(call) = empty({static_cast<int64_t>(bytes)}, {DType::u8, call.device()});
}

[[gnu::noinline]] void launch_on_stream(const ThreadState& thread, Call& call) {
  const Stream stream = Stream::current(call.device());
  if (call.device().is_cuda()) {
    detail::gpu::throw_index_error_if_any();
    for_each_operand(call, [&](const Tensor& tensor) {
      if (tensor.device() == call.device()) detail::storage_of(tensor).record_use(stream);
    });
  }
  if (!thread.is_observed()) return CallAccess::launch(call, stream);
  detail::observe({call, detail::Origin::current(), stream}, [&] { CallAccess::launch(call, stream); });
}

/// Gives the kernel its scratch memory, and launches it or hands it to the tracer.
void submit(const ThreadState& thread, Call& call) {
  const Kernel& kernel = CallAccess::kernel(call);
  if (kernel.scratch != nullptr) add_scratch(call);
  if (thread.tracer != nullptr) return thread.tracer->add(call);
  if (call.device().is_cuda() || thread.is_observed()) return launch_on_stream(thread, call);
  in_op(call.op(), [&] { kernel.run(call); });  // a new call has the CPU's stream
}

/// For a kernel that does not follow strides: runs it on contiguous copies, and copies back what it wrote.
[[gnu::noinline]] void submit_staged(const ThreadState& thread, const Call& call) {
  const NoGrad no_grad;
  Call staged = call;
  for (Tensor& input : CallAccess::inputs(staged)) {
    if (input.defined()) input = input.contiguous();
  }
  for (Tensor& output : CallAccess::outputs(staged)) {
    if (!output.is_contiguous()) output = empty(output.shape(), output.options());
  }
  submit(thread, staged);
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.writes(i) && !staged.input(i).is_same(call.input(i))) call.input(i).copy_(staged.input(i));
  }
  for (size_t i = 0; i < call.outputs().size(); ++i) {
    if (!staged.output(i).is_same(call.output(i))) call.output(i).copy_(staged.output(i));
  }
}

/// Runs a call whose outputs have memory. With `reuses_output`, the one output is an older tensor.
void execute(ThreadState& thread, Call& call, bool reuses_output = false) {
  if (!has_work(call) && !is_exported(thread)) return;
  // A version counts the writes to a storage, by which the tape notices that a tensor that it kept has changed.
  const auto raise_versions = [&] {
    for (size_t i = 0; CallAccess::writes_inputs(call) && i < call.inputs().size(); ++i) {
      if (call.writes(i)) detail::storage_of(call.input(i)).raise_version();
    }
    if (reuses_output) detail::storage_of(call.output()).raise_version();
  };
  if (thread.tracer != nullptr && in_op(call.op(), [&] { return thread.tracer->defer(call); })) return raise_versions();
  const InKernel in_kernel(thread);
  const detail::gpu::DeviceScope on_device(call.device());
  const Kernel& kernel = in_op(call.op(), [&]() -> const Kernel& { return detail::choose_kernel(thread, call); });
  CallAccess::set_kernel(call, kernel);
  raise_versions();  // before the launch, since a kernel or an observer may throw after something was written
  bool contiguous = true;
  if (!kernel.strided)
    for_each_operand(call, [&](const Tensor& tensor) { contiguous = contiguous && tensor.is_contiguous(); });
  if (contiguous) {
    submit(thread, call);
  } else {
    submit_staged(thread, call);
  }
}

/// Empties the list, and keeps its memory for the next call, which then needs none from the heap.
void recycle(const ThreadState& thread, TensorList& list) {
  list.clear();
  if (thread.spares != nullptr) thread.spares->keep_list(list);
}

TensorList list_of(std::initializer_list<detail::TensorRef> inputs) {
  TensorList list = detail::take_list();
  list.reserve(inputs.size());
  for (const auto [tensor] : inputs) tensor != nullptr ? list.emplace_back(*tensor) : list.emplace_back();
  return list;
}

/// Takes an inferred call the rest of the way: allocates its outputs, runs it, records it, and lets go of its inputs.
void complete(ThreadState& thread, Call& call) {
  if (CallAccess::is_view(call)) {
    for (const Tensor& view : call.outputs()) detail::link_view(view, call.input(0), !call.op().record().is_plain_view);
    if (is_exported(thread)) detail::export_tracer()->add_views(call);
  } else {
    for (const Tensor& output : call.outputs()) {
      const std::shared_ptr<detail::Storage>& storage = impl_of(output).storage;
      thread.tracer != nullptr ? thread.tracer->adopt(storage) : storage->allocate();
    }
    execute(thread, call);
  }
  if (is_recorded(thread, call)) in_op(call.op(), [&] { tape_hook(call); });
  recycle(thread, CallAccess::inputs(call));
}

}  // namespace

void detail::set_tape_hook(void (*record)(const Call&)) { tape_hook = record; }

Call CallAccess::infer(const Op& op, TensorList inputs, const Attrs& attrs) {
  return infer(this_thread(), op, std::move(inputs), attrs);
}

Call CallAccess::infer(const ThreadState& thread, const Op& op, TensorList&& inputs, const Attrs& attrs) {
  check_no_kernel_is_stray();
  return in_op(op, [&] {
    Call call(op, std::move(inputs), attrs);
    if (thread.tracer != nullptr && thread.tracer->is_fixed())
      for_each_operand(call, [&](const Tensor& input) { thread.tracer->observe(input); });
    if (thread.spares != nullptr) call.outputs_ = thread.spares->take_list();
    op.record().infer(call);
    for (size_t i = 0; writes_inputs(call) && i < call.written_.size(); ++i) {
      if (call.written_[i]) check_writable(call.inputs_[i]);
    }
    if (call.outputs_.empty()) check_gradient_is_not_lost(call);
    return call;
  });
}

void CallAccess::execute(Call& call) { kiln::execute(this_thread(), call); }

void CallAccess::launch(Call& call, const Stream& stream, unsigned* tickets) {
  const InKernel in_kernel(this_thread());
  const gpu::DeviceScope on_device(call.device());
  call.stream_ = stream;
  call.tickets_ = tickets;
  in_op(call.op(), [&] { call.kernel_->run(call); });
}

TensorList Op::call(TensorList inputs, const Attrs& attrs) const {
  ThreadState& thread = detail::this_thread();
  Call call = CallAccess::infer(thread, *this, std::move(inputs), attrs);
  complete(thread, call);
  return std::move(CallAccess::outputs(call));
}

[[gnu::flatten]] Tensor Op::operator()(TensorList inputs, const Attrs& attrs) const {
  ThreadState& thread = detail::this_thread();
  Call call = CallAccess::infer(thread, *this, std::move(inputs), attrs);
  complete(thread, call);
  TensorList& outputs = CallAccess::outputs(call);
  if (outputs.size() != 1) fail_in(name(), "has ", outputs.size(), " outputs, not one: use Op::call");
  Tensor output = std::move(outputs[0]);
  recycle(thread, outputs);
  return output;
}

Tensor Op::operator()(std::initializer_list<detail::TensorRef> inputs, const Attrs& attrs) const {
  return (*this)(list_of(inputs), attrs);
}

TensorList Op::call(std::initializer_list<detail::TensorRef> inputs, const Attrs& attrs) const {
  return call(list_of(inputs), attrs);
}

void Op::into(const Tensor& out, TensorList inputs, const Attrs& attrs) const {
  ThreadState& thread = detail::this_thread();
  Call call = CallAccess::infer(thread, *this, std::move(inputs), attrs);
  in_op(*this, [&] {
    require(call.outputs().size() == 1 && !CallAccess::is_view(call),
            "only an op that computes one output can write into a tensor");
    const Tensor& result = call.output();
    require(out.shape() == result.shape() && out.dtype() == result.dtype() && out.device() == result.device(),
            "the result is ", result.dtype(), ' ', result.shape(), " on ", result.device(),
            " but the tensor to write is ", out.dtype(), ' ', out.shape(), " on ", out.device());
    check_writable(out);
    check_gradient_is_not_lost(call);
  });
  if (!record_.elementwise) {  // other kernels may count on the strides and alignment that they inferred
    detail::provide_memory(impl_of(call.output()).storage);
    execute(thread, call);
    out.copy_(call.output());
    return;
  }
  if (thread.tracer != nullptr) thread.tracer->observe(out);
  for (Tensor& input : CallAccess::inputs(call)) {
    if (input.defined() && is_overwritten_early(input, out)) input = input.clone();
  }
  CallAccess::outputs(call)[0] = out;
  execute(thread, call, true);
  recycle(thread, CallAccess::inputs(call));
  recycle(thread, CallAccess::outputs(call));
}

Cost Op::cost(TensorList inputs, const Attrs& attrs) const {
  const NoGrad no_grad;
  return detail::cost_of(CallAccess::infer(*this, std::move(inputs), attrs));
}

Cost detail::cost_of(const Call& call) {
  if (call.op().record().cost != nullptr) return call.op().record().cost(call);
  Cost cost;
  if (CallAccess::is_view(call)) return cost;
  for_each_operand(call, [&](const Tensor& tensor) { cost.bytes += static_cast<double>(tensor.nbytes()); });
  for (const Tensor& output : call.outputs()) cost.operations += static_cast<double>(output.numel());
  return cost;
}

}  // namespace kiln
