// Each kernel is an op of its own, with no outputs. Its inputs are the tensors of the pointers, and its attributes hold
// the grid and the numbers. So dispatch gives it contiguous tensors and counts its writes, and `compile` records it.
#include "kiln/cuda_kernel.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>

#include "cuda_kernel/parameters.h"
#include "cuda_kernel/user_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/registry.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace detail {
namespace {

struct SourceKernelAttrs {
  rtc::Grid grid;
  std::byte numbers[Attrs::max_bytes - sizeof(rtc::Grid)];  // one after another, each as its parameter's type
};
static_assert(sizeof(SourceKernelAttrs::numbers) == 132, "docs/custom-ops.md promises this much");
static_assert(std::has_unique_object_representations_v<SourceKernelAttrs>, "attributes are compared by their bytes");

std::array<unsigned, 3> counts_of(const char* what, const Dim3& given, int64_t lowest, const Dim3& highest) {
  const std::array counts{given.x, given.y, given.z}, limits{highest.x, highest.y, highest.z};
  std::array<unsigned, 3> narrowed{};
  for (size_t i = 0; i < counts.size(); ++i) {
    require(counts[i] >= lowest && counts[i] <= limits[i], "the ", what, " is ", counts[i], " along ", "xyz"[i],
            ", but must be from ", lowest, " to ", limits[i]);
    narrowed[i] = static_cast<unsigned>(counts[i]);
  }
  return narrowed;
}

rtc::Grid grid_of(const LaunchOptions& launch) {
  const rtc::Grid grid{counts_of("grid", launch.grid, 0, {INT32_MAX, 65535, 65535}),
                       counts_of("block", launch.block, 1, {1024, 1024, 64}),
                       static_cast<unsigned>(launch.shared_bytes)};
  require(launch.shared_bytes >= 0 && launch.shared_bytes <= INT32_MAX, "shared_bytes cannot be ", launch.shared_bytes);
  return grid;
}

/// Puts the kernel's name in front of any error.
template <class Body>
decltype(auto) in_kernel_named(const std::string& name, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    fail_in(concat("CudaKernel(", name, ')'), error.what());
  }
}

}  // namespace

/// It lives as long as the process, since plans refer to its op.
class SourceKernel {
 public:
  static const SourceKernel& get(const std::string& text, const std::string& file, const std::string& name,
                                 const std::vector<std::string>& options) {
    static auto* const mutex = new std::mutex;
    static auto* const of_code = new std::map<const std::string*, std::unique_ptr<SourceKernel>>;
    auto source = std::make_unique<const UserSource>(text, file, name, options);
    // With no GPU, any architecture serves to find errors and parameters.
    const int capability = gpu::device_count() > 0 ? gpu::properties(Device::cuda()).compute_capability : 90;
    const std::string& code = rtc::compile(source->get(), capability);
    const std::lock_guard lock(*mutex);
    std::unique_ptr<SourceKernel>& kernel = (*of_code)[&code];
    if (kernel == nullptr) kernel = std::make_unique<SourceKernel>(name, std::move(source), capability);
    return *kernel;
  }

  SourceKernel(const std::string& name, std::unique_ptr<const UserSource> source, int capability)
      : name_(name), signature_(name + '('), source_(std::move(source)) {
    const std::vector<std::string> symbols = rtc::symbols_of(source_->get(), capability);
    symbol_ = symbols[0];
    parameters_ = parameters_in(symbols[1]);
    size_t bytes = 0;
    for (const KernelParameter& parameter : parameters_) {
      signature_ += (signature_.ends_with('(') ? "" : ", ") + parameter.spelling;
      bytes += parameter.is_pointer ? 0 : parameter.size;
    }
    signature_ += ')';
    require(bytes <= sizeof(SourceKernelAttrs::numbers), "its numbers take ", bytes, " bytes, but at most ",
            sizeof(SourceKernelAttrs::numbers), " can be passed. Put some in a tensor");
    require(std::ranges::any_of(parameters_, &KernelParameter::is_written), signature_,
            " can give no result: it has no pointer to memory that is not const");
    OpAccess::record(*op_) = {.name = concat("CudaKernel(", name, ')'), .infer = [this](Call& call) { infer(call); }};
    OpAccess::kernels(*op_).push_back({.name = "nvrtc",
                                       .device = DeviceType::cuda,
                                       .scratch = [this](const Call& call) { return prepare(call); },
                                       .run = [this](const Call& call) { run(call); }});
  }

  const std::string& signature() const { return signature_; }

  void launch(const LaunchOptions& options, const std::vector<Operand>& arguments) const {
    SourceKernelAttrs attrs{};
    TensorList inputs = in_kernel_named(name_, [&] {
      attrs.grid = grid_of(options);
      return take_arguments(arguments, attrs.numbers);
    });
    op_->call(std::move(inputs), attrs);
  }

 private:
  /// Writes the numbers, and gives an input for each parameter, which for a number is undefined.
  TensorList take_arguments(const std::vector<Operand>& arguments, std::byte* numbers) const {
    require(arguments.size() == parameters_.size(), signature_, " takes ", parameters_.size(), " arguments but got ",
            arguments.size());
    TensorList inputs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const KernelParameter& parameter = parameters_[i];
      parameter.check(i, arguments[i]);
      inputs.push_back(arguments[i].tensor());
      if (!parameter.is_pointer)
        parameter.store(arguments[i].number(), std::exchange(numbers, numbers + parameter.size));
    }
    return inputs;
  }

  void infer(Call& call) const {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!call.has_input(i)) continue;
      require(!is_grad_enabled() || !call.input(i).requires_grad(), "argument ", i,
              " requires a gradient, which the tape cannot take through a kernel. Call the kernel inside a "
              "CustomGradient or an autograd.Function, or detach the tensor");
      if (parameters_[i].is_written) call.will_write(i);
    }
    require(call.device().is_cuda(), "its tensors must be on a GPU, but are on ", call.device());
  }

  rtc::Function function_on(Device device) const {
    std::unique_lock lock(mutex_);
    if (const auto found = loaded_.find(device.index()); found != loaded_.end()) return found->second;
    lock.unlock();
    const rtc::Function function = rtc::load(source_->get(), device, symbol_.c_str());
    lock.lock();
    return loaded_[device.index()] = function;
  }

  /// Loads the kernel, which must not happen in a capture, and asks for no scratch memory.
  size_t prepare(const Call& call) const {
    const rtc::Function function = function_on(call.device());
    const auto& [blocks, threads, shared_bytes] = call.attrs<SourceKernelAttrs>().grid;
    const int64_t count = int64_t{threads[0]} * threads[1] * threads[2];
    require(count <= function.most_threads, "a block has ", count, " threads, but this kernel can have at most ",
            function.most_threads);
    const size_t room = gpu::properties(call.device()).max_shared_bytes - function.shared_bytes;
    require(shared_bytes <= room, "shared_bytes is ", shared_bytes, ", but this GPU has only ", room, " for it");
    return 0;
  }

  void run(const Call& call) const {
    SourceKernelAttrs attrs = call.attrs<SourceKernelAttrs>();
    if (std::ranges::count(attrs.grid.blocks, 0U) > 0) return;
    std::vector<void*> pointers(parameters_.size()), arguments;
    std::byte* number = attrs.numbers;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const KernelParameter& parameter = parameters_[i];
      if (call.has_input(i)) pointers[i] = call.input(i).raw_data();
      require(reinterpret_cast<uintptr_t>(pointers[i]) % parameter.alignment == 0, "parameter ", i, " is `",
              parameter.spelling, "`, but its tensor does not start at a multiple of ", parameter.alignment,
              " bytes. Clone it");
      arguments.push_back(parameter.is_pointer ? static_cast<void*>(&pointers[i]) : number);
      number += parameter.is_pointer ? 0 : parameter.size;
    }
    rtc::launch(function_on(call.device()), attrs.grid, arguments.data(), call.stream());
  }

  std::string name_, signature_, symbol_;
  std::unique_ptr<const UserSource> source_;
  std::vector<KernelParameter> parameters_;
  std::unique_ptr<Op> op_ = OpAccess::make();
  mutable std::mutex mutex_;
  mutable std::map<int, rtc::Function> loaded_;  // by GPU
};

}  // namespace detail

CudaKernel::CudaKernel(const std::string& source, const std::string& name, const std::vector<std::string>& options)
    : kernel_(
          detail::in_kernel_named(name, [&] { return &detail::SourceKernel::get(source, "source", name, options); })) {}

CudaKernel CudaKernel::from_file(const std::string& path, const std::string& name,
                                 const std::vector<std::string>& options) {
  return detail::in_kernel_named(
      name, [&] { return CudaKernel(detail::SourceKernel::get(detail::read_source_file(path), path, name, options)); });
}

void CudaKernel::operator()(const LaunchOptions& launch, const std::vector<Operand>& arguments) const {
  kernel_->launch(launch, arguments);
}

const std::string& CudaKernel::signature() const { return kernel_->signature(); }

}  // namespace kiln
