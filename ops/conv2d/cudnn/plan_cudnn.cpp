// Plans from cuDNN's graph API, for a graph of one convolution.
#include <optional>
#include <vector>

#include "conv2d/common/images.h"
#include "conv2d/cudnn/plan.h"
#include "kiln/kernel/dtypes.h"
#include "matmul/library_state.h"

namespace kiln::detail::conv::cudnn {

// Deprecated in favour of descriptions of a device, which serve planning without one.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr Attribute graph_handle = CUDNN_ATTR_OPERATIONGRAPH_HANDLE;
constexpr Attribute plan_handle = CUDNN_ATTR_EXECUTION_PLAN_HANDLE;
#pragma GCC diagnostic pop

constexpr std::array<int64_t, 3> tensor_ids = {'x', 'w', 'y'};

namespace {

cudnnDataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return CUDNN_DATA_DOUBLE;
    case DType::f16: return CUDNN_DATA_HALF;
    case DType::bf16: return CUDNN_DATA_BFLOAT16;
    default: return CUDNN_DATA_FLOAT;
  }
}

Descriptor describe_tensor(const CudnnProblem& problem, size_t index) {
  const Shape shape = problem.shapes()[index];
  const Strides strides = packed_strides(shape, problem.layer.is_channels_last);
  Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(problem.dtype));
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, std::array{shape[0], shape[1], shape[2], shape[3]});
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, std::array{strides[0], strides[1], strides[2], strides[3]});
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, tensor_ids[index]);
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{cudnn_alignment});
  tensor.finish();
  return tensor;
}

/// The groups follow from the channels of x and of the weight.
Descriptor describe_window(const CudnnProblem& problem) {
  const Layer& g = problem.layer;
  Descriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(compute_dtype(problem.dtype)));
  window.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION);
  window.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2});
  window.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, std::array{g.pad_top, g.pad_left});
  window.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, std::array{g.pad_top, g.pad_left});
  window.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, std::array{g.dilation_height, g.dilation_width});
  window.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, std::array{g.stride_height, g.stride_width});
  window.finish();
  return window;
}

/// What cuDNN calls the parts of each pass, in the order of ConvPass.
struct PassNames {
  cudnnBackendDescriptorType_t operation;
  std::array<Attribute, 3> tensors;
  Attribute window, alpha, beta;
};

constexpr std::array<PassNames, 3> pass_names = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

Descriptor describe_operation(const CudnnProblem& problem) {
  const PassNames& names = pass_names[static_cast<size_t>(problem.layer.pass)];
  Descriptor operation(names.operation);
  for (size_t i = 0; i < names.tensors.size(); ++i) operation.set(names.tensors[i], describe_tensor(problem, i));
  operation.set(names.window, describe_window(problem));
  if (problem.dtype == DType::f64) {
    operation.set(names.alpha, CUDNN_TYPE_DOUBLE, 1.0);
    operation.set(names.beta, CUDNN_TYPE_DOUBLE, 0.0);
  } else {
    operation.set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F);
    operation.set(names.beta, CUDNN_TYPE_FLOAT, 0.0F);
  }
  return operation;
}

/// Best first.
std::vector<Descriptor> configurations_of(const Descriptor& heuristics) {
  int64_t offered = 0;
  const cudnnStatus_t status = cudnnBackendGetAttribute(heuristics.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                                        CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &offered, nullptr);
  if (!is_accepted(status) || offered == 0) return {};
  std::vector<Descriptor> configurations;
  std::vector<cudnnBackendDescriptor_t> pointers(offered);
  for (auto& pointer : pointers) pointer = configurations.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
  const int64_t filled = heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, offered,
                                         static_cast<void*>(pointers.data()));
  configurations.erase(configurations.begin() + filled, configurations.end());
  return configurations;
}

}  // namespace

Cudnn::Cudnn() { check(cudnnCreate(&handle), "starting"); }

std::array<Shape, 3> CudnnProblem::shapes() const {
  const Layer& g = layer;
  return {Shape{g.batch, g.in_channels, g.in_height, g.in_width},
          Shape{g.out_channels, g.in_per_group(), g.filter_height, g.filter_width},
          Shape{g.batch, g.out_channels, g.out_height, g.out_width}};
}

Descriptor Suggestion::engine() const {
  Descriptor result(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t pointer = result.get();
  configuration.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, static_cast<void*>(&pointer));
  return result;
}

bool Suggestion::has_note(cudnnBackendNumericalNote_t note) const {
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  const int64_t count =
      engine().read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, notes.size(), notes.data());
  return std::count(notes.begin(), notes.begin() + count, note) > 0;
}

std::map<Knob, int64_t> Suggestion::knobs() const {
  std::vector<Descriptor> choices;
  std::vector<cudnnBackendDescriptor_t> pointers(CUDNN_KNOB_TYPE_COUNTS);
  for (auto& pointer : pointers) pointer = choices.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).get();
  const int64_t count = configuration.read(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                           std::ssize(pointers), static_cast<void*>(pointers.data()));
  std::map<Knob, int64_t> values;
  for (int64_t i = 0; i < count; ++i) {
    Knob type{};
    choices[i].read(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &type);
    choices[i].read(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1, &values[type]);
  }
  return values;
}

bool Suggestion::is_compiled_at_run_time() const {
  std::array<cudnnBackendBehaviorNote_t, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT> notes{};
  const int64_t count =
      engine().read(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, notes.size(), notes.data());
  return std::count(notes.begin(), notes.begin() + count, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
}

bool Suggestion::keeps_dtype(const CudnnProblem& problem) const {
  const bool may_round = problem.dtype != DType::f32 || problem.layer.has_tensor_cores;
  return !has_note(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         (may_round || !has_note(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
}

// Fourier's and Winograd's transforms lose a few bits, as TF32 does. But Winograd's for filters past 3 by 3 leaves
// under three digits.
bool Suggestion::is_acceptable(const CudnnProblem& problem) const {
  const bool is_tf32 = problem.dtype == DType::f32 && problem.layer.has_tensor_cores;
  return keeps_dtype(problem) && !has_note(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
         !has_note(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
         (is_tf32 || !has_note(CUDNN_NUMERICAL_NOTE_FFT)) &&
         ((is_tf32 && problem.layer.filter_taps() <= 9) || !is_winograd(problem.layer, *this));
}

std::vector<Suggestion> suggestions(Device device, const CudnnProblem& problem, cudnnBackendHeurMode_t mode) {
  cudnnHandle_t handle = library_state<Cudnn>(device).handle;
  const Descriptor operation = describe_operation(problem);
  if (!operation.try_finish()) return {};
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation);
  graph.set(graph_handle, CUDNN_TYPE_HANDLE, handle);
  if (!graph.try_finish()) return {};
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (!heuristics.try_finish()) return {};
  std::vector<Suggestion> found;
  for (const Descriptor& configuration : configurations_of(heuristics)) found.push_back({heuristics, configuration});
  return found;
}

std::optional<CudnnPlan> make_plan(Device device, const Suggestion& suggestion) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, suggestion.configuration);
  plan.set(plan_handle, CUDNN_TYPE_HANDLE, library_state<Cudnn>(device).handle);
  if (!plan.try_finish()) return {};
  int64_t bytes = 0;
  plan.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
  return CudnnPlan{suggestion, plan, static_cast<size_t>(bytes)};
}

void execute(Device device, cudaStream_t stream, const CudnnPlan& plan, const std::array<void*, 3>& addresses,
             void* workspace) {
  Descriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  arguments.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses);
  arguments.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, tensor_ids);
  arguments.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace);
  arguments.finish();
  cudnnHandle_t handle = library_state<Cudnn>(device).handle;
  check(cudnnSetStream(handle, stream), "choosing a stream");
  gpu::with_room([&] { check(cudnnBackendExecute(handle, plan.descriptor.get(), arguments.get()), "convolving"); });
}

}  // namespace kiln::detail::conv::cudnn
