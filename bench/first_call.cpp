#include <cstdlib>
#include <filesystem>

#include "measure.h"
#include "process.h"

namespace bench {
namespace {

namespace fs = std::filesystem;

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::absolute(fs::temp_directory_path()) / "kiln-bench-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw Error("cannot make the folder " + path_);
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace

void measure_first_calls(Result& result, const std::vector<std::string>& command) {
  const TemporaryFolder caches;
  const auto seconds = [&] {
    // The second is the cache of the driver and of NVRTC itself.
    const Outcome outcome =
        run_process(command, "", {"KILN_CACHE_DIR=" + caches.path(), "CUDA_CACHE_PATH=" + caches.path() + "/cuda"});
    if (outcome.status != 0) throw Error("the first call failed in a process of its own");
    return std::stod(outcome.printed);
  };
  StepFigures& step = result.step.value();
  step.first_call_s = seconds();
  step.warm_call_s = seconds();
}

}  // namespace bench
