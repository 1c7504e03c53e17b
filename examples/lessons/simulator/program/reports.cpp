// How a program learns of errors, and how its mistakes are told.
#include <unistd.h>

#include <array>
#include <cstdio>
#include <iostream>
#include <string_view>
#include <utility>

#include "simulator/program/program.h"
#include "simulator/symbols.h"
#include "simulator/text.h"

namespace simulator {
namespace {

cudaError_t last_error = cudaSuccess;

}  // namespace

std::string text_of(const Site& site) {
  const std::string_view path = site.file;
  return concat(path.substr(path.find_last_of('/') + 1), ':', site.line);
}

std::string line_of(uintptr_t instruction) {
  if (instruction == 0) return {};
  const std::string command = concat("addr2line --inlines --basenames --exe=/proc/", getpid(), "/exe ", std::hex,
                                     address_in_file(instruction) - 1);
  FILE* const answer = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor): it holds only numbers
  if (answer == nullptr) return {};
  // The innermost function comes first, and may be one of the simulator's own, such as __ldg.
  std::string line;
  for (std::array<char, 512> text{}; line.empty() && std::fgets(text.data(), text.size(), answer) != nullptr;) {
    const std::string_view place = text.data();
    if (!place.starts_with('?') && !place.starts_with("cuda_runtime.h"))
      line = place.substr(0, place.find_first_of(" \n", place.find(':')));
  }
  pclose(answer);
  return line;
}

void fail(const std::string& where, const std::string& message) {
  std::cout.flush();
  std::fflush(nullptr);
  std::cerr << where << (where.empty() ? "" : ": ") << message << '\n';
  std::_Exit(1);
}

cudaError_t remember(cudaError_t error) { return last_error = error; }

}  // namespace simulator

cudaError_t cudaGetLastError() { return std::exchange(simulator::last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return simulator::last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorNotReady: return "cudaErrorNotReady";
    default: return "cudaErrorInvalidValue";
  }
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNotReady: return "device not ready";
    default: return "invalid argument";
  }
}
