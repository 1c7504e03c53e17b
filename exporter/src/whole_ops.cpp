// Ops that exist only while a model is exported. Each stands for a function that otherwise calls more ops the longer a
// dimension is, or reads a size from the device. They have no kernels and no gradients, and the registry lacks them.
#include "kiln/detail/registry.h"
#include "tracer.h"

namespace kiln::exporter {
namespace {

void infer_whole_nonzero(Call& call) {
  call.add_output({GraphTracer::current().count_nonzero(call.input(0)), call.input(0).rank()}, DType::i64);
}

/// (x, weight_ih, weight_hh, bias_ih, bias_hh, lengths, h, and for an LSTM c) -> (each step's output, h, c)
void infer_whole_recurrent(Call& call) {
  const Tensor &x = call.input(0), &h = call.input(6);
  require(is_floating(x.dtype()), "needs a floating input but got ", x.dtype());
  Shape steps = h.shape();
  steps.insert(0, x.size(0));
  call.add_output(steps, x.dtype());
  for (size_t i = 6; i < call.inputs().size(); ++i) call.add_output(h.shape(), x.dtype());
}

const Op* new_whole_op(const char* name, void (*infer)(Call&)) {
  Op* const op = detail::OpAccess::make().release();  // a tape may hold it for ever
  detail::OpAccess::record(*op) = {.name = name, .infer = infer};
  return op;
}

}  // namespace

const Op& whole_op(std::string_view function) {
  static const Op* const places = new_whole_op("nonzero", infer_whole_nonzero);
  static const Op* const recurrent = new_whole_op("recurrent", infer_whole_recurrent);
  return function == "nonzero" ? *places : *recurrent;
}

}  // namespace kiln::exporter
