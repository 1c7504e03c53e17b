#include "program.h"

#include <kiln/error.h>
#include <unistd.h>

#include <cmath>
#include <span>

namespace example {

std::filesystem::path output_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (!error && access(path.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) throw kiln::Error("cannot write to the folder \"" + path + "\": " + error.message());
  return path;
}

void refuse_to_replace(const std::vector<std::filesystem::path>& files, const std::string& other_ways) {
  for (const std::filesystem::path& file : files) {
    if (std::error_code no_folder; !std::filesystem::exists(file, no_folder)) continue;
    throw kiln::Error(file.string() + " is there from an earlier run. Add --overwrite to replace it, or " + other_ways);
  }
}

// FNV-1a.
std::string digest(const kiln::Tensor& data) {
  const kiln::Tensor on_host = data.to(kiln::Device::cpu()).contiguous();
  uint64_t hash = 0xcbf29ce484222325;
  for (const uint8_t byte : std::span(static_cast<const uint8_t*>(on_host.raw_data()), on_host.nbytes()))
    hash = (hash ^ byte) * 0x100000001b3;
  return std::to_string(hash);
}

double finite_loss(double loss) {
  if (!std::isfinite(loss)) throw kiln::Error("the loss is no longer finite: try a lower --lr");
  return loss;
}

}  // namespace example
