#pragma once

#include <cudnn.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "kiln/detail/gpu.h"
#include "kiln/kernel/require.h"

namespace kiln::detail::conv::cudnn {

using Attribute = cudnnBackendAttributeName_t;

inline void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  gpu::fail_in_library(concat("cuDNN failed while ", doing, ": ", cudnnGetErrorString(status), " ", detail.data()),
                       status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED);
}

/// False if cuDNN has declined the problem, as it will each time. Any other failure may pass, and is thrown: taken for
/// a refusal, it would change a layer's kernel, and so its bits, for the life of the process.
inline bool is_accepted(cudnnStatus_t status) {
  const int category = CUDNN_STATUS_CATEGORY(static_cast<int>(status));
  if (category == CUDNN_STATUS_NOT_SUPPORTED || category == CUDNN_STATUS_BAD_PARAM ||
      status == CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED) {
    return false;
  }
  check(status, "planning a convolution");
  return true;
}

/// A shared handle to one of cuDNN's descriptors, which keeps alive those that it was given.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(cudnnBackendCreateDescriptor(type, &created), "making a descriptor");
    pointer_.reset(created, cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t get() const { return pointer_.get(); }

  template <class T, size_t N>
  void set(Attribute name, cudnnBackendAttributeType_t type, const std::array<T, N>& values) {
    check(cudnnBackendSetAttribute(get(), name, type, N, static_cast<const void*>(values.data())),
          "describing a convolution");
  }
  template <class T>
  void set(Attribute name, cudnnBackendAttributeType_t type, T value) {
    set(name, type, std::array{value});
  }
  void set(Attribute name, const Descriptor& part) {
    set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
    parts_.push_back(part);
  }

  /// Reads up to `room` values, and gives their number.
  int64_t read(Attribute name, cudnnBackendAttributeType_t type, int64_t room, void* values) const {
    int64_t count = 0;
    check(cudnnBackendGetAttribute(get(), name, type, room, &count, values), "reading a descriptor");
    return std::min(count, room);
  }

  void finish() const { check(cudnnBackendFinalize(get()), "describing a convolution"); }
  /// For descriptors by which cuDNN may decline the problem.
  bool try_finish() const { return is_accepted(cudnnBackendFinalize(get())); }

 private:
  std::vector<Descriptor> parts_;
  std::shared_ptr<void> pointer_;
};

}  // namespace kiln::detail::conv::cudnn
