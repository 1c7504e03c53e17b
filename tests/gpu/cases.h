#pragma once

#include <functional>
#include <string>
#include <vector>

/// Small cases that between them launch every CUDA kernel. They check no results: they are for a sanitizer to watch.
namespace kiln::test {

struct Case {
  enum class Kind {
    given,
    derived,   // from a sample, and so an op may refuse its values
    generated  // NVRTC compiles a kernel for it that no other case may have
  };

  std::string name;  // the same in every process, and unique within its group
  Kind kind;
  std::function<void()> run;  // good only during the visit
};

using VisitCase = std::function<void(const Case&)>;

struct CaseGroup {
  std::string name;
  std::function<void(const VisitCase&)> visit_each;
  /// The kernels that it is there to launch, each as "op kernel".
  std::vector<std::string> kernels = {};
};

/// A group for each op of the registry, made of its samples.
std::vector<CaseGroup> sample_cases();
/// Groups for kernels, and paths in them, that only inputs larger than any sample reach.
std::vector<CaseGroup> layer_cases();
/// Groups for the code that `compile` generates.
std::vector<CaseGroup> step_cases();

}  // namespace kiln::test
