#include "kiln/detail/epilogue.h"

#include <map>

#include "kiln/detail/dispatch.h"

namespace kiln::detail {
namespace {

auto& epilogue_hosts() {
  static auto* const hosts = new std::map<std::pair<std::string, DeviceType>, EpilogueHost>;
  return *hosts;
}

}  // namespace

void add_epilogue_host(std::string_view op, DeviceType device, EpilogueHost host) {
  epilogue_hosts().insert_or_assign({std::string(op), device}, std::move(host));
}

const EpilogueHost* epilogue_host_of(const Call& call) {
  if (!CallAccess::kernel(call).has_epilogue) return nullptr;
  const auto found = epilogue_hosts().find({call.op().name(), call.device().type()});
  return found != epilogue_hosts().end() ? &found->second : nullptr;
}

}  // namespace kiln::detail
