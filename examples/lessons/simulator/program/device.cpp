// What a program can ask about the one simulated device.
#include "simulator/program/program.h"
#include "simulator/text.h"

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device, simulator::Site site) {
  if (device != 0) simulator::fail(text_of(site), simulator::concat("the simulator has device 0, and no ", device));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = cudaDeviceProp().*attribute;
  return cudaSuccess;
}

cudaError_t cudaDeviceReset() { return cudaDeviceSynchronize(); }

long long clock64() {
  static long long cycles = 0;
  return cycles += 1'000'000;
}
