#include "kiln/detail/cpu_vectors.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

int supported_bytes() {
#ifdef __x86_64__
  __builtin_cpu_init();  // a static initialiser may run an op
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) return 16;
  const bool has_avx512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? 64 : 32;
#else
  return 16;
#endif
}

int allowed_bytes() {
  const char* const setting = std::getenv("KILN_VECTOR_BITS");  // NOLINT(concurrency-mt-unsafe): kiln sets none
  const std::string_view bits = setting != nullptr && *setting != '\0' ? setting : "512";
  require(bits == "128" || bits == "256" || bits == "512", "KILN_VECTOR_BITS must be 128, 256 or 512 but is \"", bits,
          '"');
  return bits == "128" ? 16 : bits == "256" ? 32 : 64;
}

}  // namespace

int widest_vector_bytes() {
  static const int bytes = std::min(supported_bytes(), allowed_bytes());
  return bytes;
}

}  // namespace kiln::detail
