#include "kiln/device.h"

#include <atomic>
#include <charconv>
#include <cstdio>
#include <fstream>

#include "kiln/detail/gpu.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

constinit std::atomic<bool> tf32_allowed = true;

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace

Device Device::cuda(int index) {
  const int count = cuda_device_count();
  if (count == 0) fail("cuda:", index, " is not available: ", detail::gpu::why_unavailable());
  require(index >= 0 && index < count, "cuda:", index, " is not available: this machine has ", count,
          count == 1 ? " GPU" : " GPUs", ", numbered from 0");
  Device device;
  device.type_ = DeviceType::cuda;
  device.index_ = static_cast<uint8_t>(index);
  return device;
}

Device Device::best() {
  static const Device chosen = [] {
    for (int index = 0; index < cuda_device_count(); ++index) {
      const std::string reason = detail::gpu::why_no_code(cuda(index));
      if (reason.empty()) return cuda(index);
      std::fprintf(stderr, "kiln: not using a GPU: %s\n", reason.c_str());
    }
    return cpu();
  }();
  return chosen;
}

Device Device::parse(std::string_view text) {
  if (text == "cpu") return cpu();
  if (text == "best") return best();
  if (text == "cuda") return cuda();
  if (constexpr std::string_view prefix = "cuda:"; text.starts_with(prefix)) {
    const std::string_view digits = text.substr(prefix.size());
    int index = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), index);
    if (error == std::errc{} && end == digits.data() + digits.size() && index >= 0) return cuda(index);
  }
  fail("unknown device \"", text, "\": expected cpu, cuda, cuda:N or best");
}

std::string Device::hardware_name() const { return is_cuda() ? detail::gpu::properties(*this).name : cpu_name(); }

int Device::compute_capability() const { return is_cuda() ? detail::gpu::properties(*this).compute_capability : 0; }

std::string to_string(Device device) { return device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "cpu"; }

std::ostream& operator<<(std::ostream& out, Device device) { return out << to_string(device); }

int cuda_device_count() { return detail::gpu::device_count(); }

void synchronize() {
  detail::forbid_in_trace("synchronize");
  detail::gpu::synchronize_all();
}

bool allow_tf32() { return tf32_allowed.load(std::memory_order_relaxed); }

void set_allow_tf32(bool allow) {
  detail::forbid_in_trace("set_allow_tf32");
  tf32_allowed.store(allow, std::memory_order_relaxed);
}

}  // namespace kiln
