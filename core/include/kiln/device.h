#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace kiln {

/// The kinds of device.
enum class DeviceType : uint8_t { cpu, cuda };

/// Where a tensor lives: the CPU (the default), or one GPU.
class Device {
 public:
  constexpr Device() = default;

  /// The CPU.
  static constexpr Device cpu() { return {}; }
  /// GPU number `index`; an error that says why if this build or machine has no such GPU.
  static Device cuda(int index = 0);
  /// The first GPU that this build has code for, else the CPU. It says on stderr why it passed a GPU over.
  static Device best();
  /// From "cpu", "cuda", "cuda:N" or "best".
  static Device parse(std::string_view text);

  /// Its kind, and which GPU it is; the CPU's index is 0.
  constexpr DeviceType type() const { return type_; }
  constexpr int index() const { return index_; }
  constexpr bool is_cpu() const { return type_ == DeviceType::cpu; }
  constexpr bool is_cuda() const { return type_ == DeviceType::cuda; }

  /// The hardware's own name, such as "NVIDIA H100 80GB HBM3".
  std::string hardware_name() const;
  /// A GPU's generation, such as 75 for a T4 and 90 for an H100; 0 for the CPU.
  int compute_capability() const;

  friend constexpr bool operator==(const Device&, const Device&) = default;

 private:
  DeviceType type_ = DeviceType::cpu;
  uint8_t index_ = 0;
};

/// "cpu" or "cuda:0".
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& out, Device device);

/// The number of usable GPUs: 0 without a GPU, a driver, or CUDA in the build.
int cuda_device_count();

/// Waits for all work on every GPU in use, then throws any error that a kernel recorded.
void synchronize();

/// Whether f32 matrix products and wide convolutions on a GPU may round their inputs to TF32. On by default.
bool allow_tf32();
void set_allow_tf32(bool allow);

/// The number of threads that CPU kernels use. Results repeat bit for bit at a given number.
int num_threads();
void set_num_threads(int count);

}  // namespace kiln
