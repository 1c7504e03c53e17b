#include "kiln/kernel/named_attrs.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "kiln/kernel/require.h"

namespace kiln {
namespace {

struct Table {
  std::mutex mutex;
  std::map<const Op*, detail::AttrNames> names;
};

Table& table() {
  static auto* const instance = new Table;  // lives as long as the ops do
  return *instance;
}

void set_field(const Op& op, const std::vector<detail::AttrField>& fields, void* attrs, const std::string& name,
               Scalar value) {
  const auto field = std::ranges::find(fields, name, &detail::AttrField::name);
  if (field == fields.end()) {
    std::string known;
    for (const detail::AttrField& other : fields) known += (known.empty() ? "" : ", ") + other.name;
    fail(op.name(), ": there is no attribute \"", name, "\". It has: ", known);
  }
  require_in(op.name(), field->set(attrs, value), "the attribute \"", name,
             "\" needs an integer within its type's range, but got the ", value.dtype(), ' ', value.as<double>());
}

}  // namespace

const Op& detail::name_attrs(const Op& op, AttrNames names) {
  const std::lock_guard lock(table().mutex);
  table().names.insert_or_assign(&op, std::move(names));
  return op;  // NOLINT(bugprone-return-const-ref-from-parameter): an Op is never a temporary
}

Attrs make_attrs(const Op& op, const AttrValues& values) {
  const std::lock_guard lock(table().mutex);
  const auto found = table().names.find(&op);
  if (found == table().names.end()) {
    if (values.empty()) return {};
    fail(op.name(), ": got the attribute \"", values.front().first,
         "\", but the op has no named attributes. Name them with name_attrs where it is defined");
  }
  return found->second.make([&](void* attrs) {
    for (const auto& [name, value] : values) set_field(op, found->second.fields, attrs, name, value);
  });
}

}  // namespace kiln
