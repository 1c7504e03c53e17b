// The op's inputs are its transport's turn, then the tensors to sum. As an op, a sum is part of a compiled step.
#include "sum_over_ranks.h"

#include <cstring>

#include "job_state.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/op.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

struct SumAttrs {
  uint32_t label;
};

/// Words that are the same on all ranks only if their sums match, near enough to catch a slip.
std::string describe(std::span<const Tensor> tensors, uint32_t label, const char* carrier) {
  const DType dtype = tensors[0].dtype();
  if (label == 0) return concat("summing ", dtype, ' ', tensors[0].shape(), " over ", carrier);
  int64_t elements = 0;
  for (const Tensor& tensor : tensors) elements += tensor.numel();
  return concat("summing ", tensors.size(), " gradients of ", elements, ' ', dtype, " in all (set ", label, ") over ",
                carrier);
}

void infer_sum(Call& call) {
  const DType dtype = call.input(1).dtype();
  require(dtype == DType::f32 || dtype == DType::f64 || dtype == DType::i64, "takes f32, f64 or i64 but got ", dtype);
  call.will_write(0);
  for (const Tensor& tensor : std::span(call.inputs()).subspan(1)) {
    require(tensor.dtype() == dtype, "needs one dtype but got ", dtype, " and ", tensor.dtype());
    call.add_output(tensor.shape(), dtype);
  }
}

size_t bytes_of_all(const Call& call) {
  size_t bytes = 0;
  for (const Tensor& total : call.outputs()) bytes += total.nbytes();
  return bytes;
}

void sum_with_mpi(const Call& call) {
  const auto for_each_part = [&](const auto& visit) {
    std::byte* part = call.scratch();
    for (size_t i = 0; i < call.outputs().size(); part += call.output(i++).nbytes()) {
      if (call.output(i).numel() > 0) visit(i, part, call.output(i).nbytes());
    }
  };
  for_each_part(
      [&](size_t i, std::byte* part, size_t bytes) { std::memcpy(part, call.input(i + 1).raw_data(), bytes); });
  const DType dtype = call.output().dtype();
  const auto count = static_cast<int64_t>(bytes_of_all(call) / size_of(dtype));
  JobState::get().ranks.sum(describe(call.outputs(), call.attrs<SumAttrs>().label, "MPI"), call.scratch(), count,
                            dtype);
  for_each_part([&](size_t i, std::byte* part, size_t bytes) { std::memcpy(call.output(i).raw_data(), part, bytes); });
}

const Op& sum_op = define_op({
    .name = "sum_over_ranks",
    .infer = infer_sum,
    .kernels = {{.name = "mpi", .scratch = bytes_of_all, .run = sum_with_mpi}},
});

}  // namespace

int64_t signature_of_sum(const Call& call) {
  const size_t hash = std::hash<std::string>()(describe(call.outputs(), call.attrs<SumAttrs>().label, "NCCL"));
  return static_cast<int64_t>(hash % (size_t{1} << 40));
}

TensorList sum_over_ranks(const TensorList& tensors, uint32_t label) {
  JobState& job = JobState::get();
  const DType dtype = tensors[0].dtype();
  const Device device = tensors[0].device();
  const bool with_nccl = job.uses_nccl_for(device);
  require(with_nccl || !device.is_cuda() || !job.uses_nccl_for(job.device), "rank ", job.ranks.rank(),
          " has a tensor to sum on ", device, ", but its Job's device is ", job.device);
  // The kernel checks too, since a replay cannot ask the host; but here the host can say what each rank is doing.
  if (with_nccl && current_tracer() == nullptr) job.ranks.meet(describe(tensors, label, "NCCL"));

  TensorList inputs = {with_nccl ? job.nccl_turn : job.mpi_turn};
  for (const Tensor& tensor : tensors)
    inputs.push_back(tensor.to(size_of(dtype) == 2 ? DType::f32 : dtype).to(inputs[0].device()));
  TensorList totals = sum_op.call(std::move(inputs), SumAttrs{label});
  for (Tensor& total : totals) total = total.to(device).to(dtype);
  return totals;
}

}  // namespace kiln::detail
