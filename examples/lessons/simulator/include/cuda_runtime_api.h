// Stands in for CUDA's header of this name: the functions that a whole program's host code calls. ../program/ has them.
#pragma once

// A program for nvcc often relies on these without including them.
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "simulator/launch.h"

// NOLINTBEGIN(readability-identifier-naming)
namespace simulator {
struct Stream;
struct Event;
}  // namespace simulator
using cudaStream_t = simulator::Stream*;
using cudaEvent_t = simulator::Event*;

// Errors. A mistake ends the program with a report, so only running out of memory and "not ready" are ever returned.

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorNotReady = 600,
};
using cudaError_t = cudaError;

cudaError_t cudaGetLastError();
cudaError_t cudaPeekAtLastError();
const char* cudaGetErrorName(cudaError_t error);
const char* cudaGetErrorString(cudaError_t error);

namespace simulator {

/// The place in the source of a call that has this as a default argument.
struct Site {
  Site(const char* in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}

  const char* file;
  int line;
};

enum class Space { device, managed, pinned, variable, constant };

cudaError_t allocate(void** pointer, size_t bytes, Space space, Site site);

// What translate.py writes.

/// Makes a `__device__` or `__constant__` variable known.
bool add_variable(const char* name, const volatile void* start, size_t bytes, Space space);

void hold_job(const Job& job, const char* signature, void (*destroy)(const void* arguments));

/// A call of a kernel only keeps its body, with the arguments that this has captured. Each thread then runs a copy.
template <class Body>
void hold(const char* name, const char* signature, const Body& body) {
  const auto run = [](const void* closure) { Body (*static_cast<const Body*>(closure))(); };
  const auto destroy = [](const void* closure) { delete static_cast<const Body*>(closure); };
  hold_job({nullptr, run, new Body(body), sizeof(Body), name}, signature, destroy);
}

/// Queues the kernel that was just called. Its arguments are those between `<<<` and `>>>`.
void launch_held(dim3 blocks, dim3 threads, size_t shared_bytes = 0, cudaStream_t stream = nullptr, Site site = {});

}  // namespace simulator

// Memory

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};
enum { cudaHostAllocDefault, cudaHostAllocPortable, cudaHostAllocMapped };

template <class T>
cudaError_t cudaMalloc(T** pointer, size_t bytes, simulator::Site site = {}) {
  return simulator::allocate((void**)pointer, bytes, simulator::Space::device, site);
}

template <class T>
cudaError_t cudaMallocManaged(T** pointer, size_t bytes, unsigned /*flags*/ = 0, simulator::Site site = {}) {
  return simulator::allocate((void**)pointer, bytes, simulator::Space::managed, site);
}

template <class T>
cudaError_t cudaMallocHost(T** pointer, size_t bytes, unsigned /*flags*/ = 0, simulator::Site site = {}) {
  return simulator::allocate((void**)pointer, bytes, simulator::Space::pinned, site);
}
#define cudaHostAlloc cudaMallocHost

cudaError_t cudaFree(void* pointer, simulator::Site site = {});
cudaError_t cudaFreeHost(void* pointer, simulator::Site site = {});
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, simulator::Site site = {});
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream = nullptr, simulator::Site site = {});
cudaError_t cudaMemset(void* to, int value, size_t bytes, simulator::Site site = {});
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream = nullptr,
                            simulator::Site site = {});

template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice, simulator::Site site = {}) {
  return cudaMemcpy((char*)&symbol + offset, from, bytes, kind, site);
}

template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost, simulator::Site site = {}) {
  return cudaMemcpy(to, (const char*)&symbol + offset, bytes, kind, site);
}

template <class... Where>
cudaError_t cudaMemPrefetchAsync(const void*, size_t, const Where&...) {
  return cudaSuccess;
}

// Streams and events

enum { cudaStreamDefault, cudaStreamNonBlocking };
enum { cudaEventDefault, cudaEventBlockingSync, cudaEventDisableTiming };

cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamCreate(cudaStream_t* stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags = 0);
cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned flags = 0);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream = nullptr);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
/// The simulator has no times, so this gives NaN.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

/// For device code. It moves on by a million at each call, so that a loop that waits for it soon ends.
long long clock64();

// The one device

struct cudaDeviceProp {
  char name[256] = "kiln's simulator";
  int major = 7, minor = 5;
  int multiProcessorCount = 2;
  int warpSize = 32;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 1024;
  int maxThreadsDim[3] = {1024, 1024, 64};
  int maxGridSize[3] = {INT32_MAX, 65535, 65535};
  int regsPerBlock = 65536;
  size_t totalGlobalMem = size_t{4} << 30;
  size_t totalConstMem = 65536;
  size_t sharedMemPerBlock = sizeof(simulator::dynamic_shared_memory);
};

using cudaDeviceAttr = int cudaDeviceProp::*;
inline constexpr cudaDeviceAttr cudaDevAttrMultiProcessorCount = &cudaDeviceProp::multiProcessorCount,
                                cudaDevAttrMaxThreadsPerBlock = &cudaDeviceProp::maxThreadsPerBlock,
                                cudaDevAttrWarpSize = &cudaDeviceProp::warpSize;

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device, simulator::Site site = {});
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceReset();
// NOLINTEND(readability-identifier-naming)
