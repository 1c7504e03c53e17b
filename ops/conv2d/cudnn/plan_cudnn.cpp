// Plans from cuDNN's graph API, for a graph of one convolution.
#include <map>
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

Shape shape_of(const std::array<int64_t, 4>& sizes) { return {sizes[0], sizes[1], sizes[2], sizes[3]}; }

Descriptor describe_tensor(const CudnnProblem& problem, size_t index) {
  const Strides strides = packed_strides(shape_of(problem.shapes[index]), problem.channels_last);
  Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(problem.dtype));
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, problem.shapes[index]);
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, std::array{strides[0], strides[1], strides[2], strides[3]});
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, tensor_ids[index]);
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{cudnn_alignment});
  tensor.finish();
  return tensor;
}

/// The groups follow from the channels of x and of the weight.
Descriptor describe_window(const CudnnProblem& problem) {
  Descriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(compute_dtype(problem.dtype)));
  window.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION);
  window.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2});
  window.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, problem.padding);
  window.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, problem.padding);
  window.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, problem.dilation);
  window.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, problem.stride);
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
  const PassNames& names = pass_names[static_cast<size_t>(problem.pass)];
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

/// Enough for an engine that transposes and pads every operand, and too little for one that unfolds all patches.
size_t max_workspace_bytes(const CudnnProblem& problem) {
  int64_t elements = 0;
  for (const auto& sizes : problem.shapes) elements += shape_of(sizes).numel();
  return (size_t{128} << 20) + 3 * elements * size_of(problem.dtype);
}

struct Cudnn {
  cudnnHandle_t handle = nullptr;
  std::map<CudnnProblem, std::optional<CudnnPlan>> plans;

  Cudnn() { check(cudnnCreate(&handle), "starting"); }
};

/// Heuristic A is a decision tree, and B a neural network. Over the layers of `./dev bench convolutions`, A's first
/// suggestion is the better one, but for the cases below, where it can take ten times as long as B's.
bool takes_heuristic_b(const CudnnProblem& problem) {
  const auto& [x, weight, y] = problem.shapes;
  const bool is_strided = problem.stride[0] * problem.stride[1] > 1, is_f32 = problem.dtype == DType::f32;
  const bool has_few_inputs = weight[1] < 8, has_many_groups = x[1] >= 8 * weight[1];
  if (problem.pass == ConvPass::forward) return is_f32 && is_strided && !has_few_inputs && !has_many_groups;
  if (x[1] > weight[1] && problem.pass == ConvPass::weight_grad) return true;  // any groups
  if (has_many_groups) return weight[1] == 1 && !problem.channels_last;
  return is_strided || has_few_inputs || (is_f32 && !problem.channels_last);
}

// Either heuristic may suggest nothing.
std::optional<CudnnPlan> choose_plan(Device device, const CudnnProblem& problem) {
  std::array modes{CUDNN_HEUR_MODE_INSTANT, CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK};
  if (takes_heuristic_b(problem)) std::swap(modes[0], modes[1]);
  for (const cudnnBackendHeurMode_t mode : modes) {
    for (const Suggestion& suggestion : suggestions(device, problem, mode)) {
      if (!suggestion.is_acceptable(problem)) continue;
      std::optional<CudnnPlan> plan = make_plan(device, suggestion);
      if (plan && plan->workspace_bytes <= max_workspace_bytes(problem)) return plan;
    }
  }
  return {};
}

}  // namespace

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

bool Suggestion::keeps_dtype(const CudnnProblem& problem) const {
  return !has_note(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         (problem.dtype != DType::f32 || problem.tf32 || !has_note(CUDNN_NUMERICAL_NOTE_TENSOR_CORE));
}

bool Suggestion::is_acceptable(const CudnnProblem& problem) const {
  // Their transforms lose a few bits.
  const bool transforms = has_note(CUDNN_NUMERICAL_NOTE_FFT) || has_note(CUDNN_NUMERICAL_NOTE_WINOGRAD);
  return keeps_dtype(problem) && (problem.tf32 || !transforms) && !has_note(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
         !has_note(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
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

const CudnnPlan* find_cudnn_plan(Device device, const CudnnProblem& problem) {
  const gpu::DeviceScope scope(device);
  return gpu::with_room([&]() -> const CudnnPlan* {
    auto& plans = library_state<Cudnn>(device).plans;
    auto found = plans.find(problem);
    if (found == plans.end()) found = plans.emplace(problem, choose_plan(device, problem)).first;
    return found->second ? &*found->second : nullptr;
  });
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
