#include "kiln/detail/missing_rule.h"

#include <map>
#include <mutex>

namespace kiln::detail {
namespace {

struct MissingRules {
  std::mutex mutex;
  std::map<const Op*, std::string> reasons;
};

MissingRules& missing_rules() {
  static auto* const instance = new MissingRules;  // never destroyed, like the ops
  return *instance;
}

}  // namespace

void explain_missing_rule(const Op& op, std::string reason) {
  const std::lock_guard lock(missing_rules().mutex);
  missing_rules().reasons[&op] = std::move(reason);
}

std::string why_rule_is_missing(const Op& op) {
  const std::lock_guard lock(missing_rules().mutex);
  const auto found = missing_rules().reasons.find(&op);
  return found != missing_rules().reasons.end() ? found->second : "";
}

}  // namespace kiln::detail
