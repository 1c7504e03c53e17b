#pragma once

#include <compare>
#include <set>
#include <string>

/// What the library tells the CUDA runtime: which `__global__` functions it has, and which it launches.
namespace kiln::test {

/// Launches of one instance of a function are alike if they agree in what mostly picks its path.
struct LaunchKind {
  const void* instance;
  unsigned threads;
  bool has_several_blocks;

  auto operator<=>(const LaunchKind&) const = default;
};

/// Those since the last call.
std::set<LaunchKind> take_launches();

/// The name without template arguments, which the instances of a template share.
const std::string& function_name(const void* instance);
/// All but those without parameters, which can touch no tensor and are never launched.
std::set<std::string> all_function_names();

/// The launches that only seem to succeed: those of cuBLASLt and cuDNN, or also those that `take_launches` lists.
enum class Skipped { none, libraries, all };
void skip_launches(Skipped which);

}  // namespace kiln::test
