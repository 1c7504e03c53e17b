#include "kiln/detail/registry.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "kiln/kernel/require.h"
#include "registration.h"

namespace kiln {
namespace {

using detail::OpAccess;
using detail::Registration;
using OpMap = std::map<std::string, std::unique_ptr<Op>, std::less<>>;

struct Registry {
  std::mutex mutex;
  OpMap ops;  // one that so far has only been given kernels has no `infer`, and counts as not there
  OpMap unregistered;
  std::set<std::string, std::less<>> awaited;  // the names of such ops, until an error has told of them
  std::atomic<bool> awaits_any = false;
  std::list<Kernel> retired;
  std::vector<std::unique_ptr<Op>> retired_ops;
};

Registry& registry() {
  static auto* const instance = new Registry;  // never destroyed: static objects may call ops as they end
  return *instance;
}

Op& entry_of(OpMap& ops, std::string_view name) {
  const auto found = ops.find(name);
  if (found != ops.end()) return *found->second;
  Op& op = *ops.emplace(name, OpAccess::make()).first->second;
  OpAccess::record(op).name = name;
  return op;
}

bool is_defined(const Op& op) { return op.record().infer != nullptr; }

bool is_tried_before(const Kernel& a, const Kernel& b) {
  return a.priority != b.priority ? a.priority > b.priority : a.name < b.name;
}

/// Keeps the kernel's address. Does nothing if it is not in `from`.
void move_kernel(const Kernel* kernel, std::list<Kernel>& from, std::list<Kernel>& to) {
  const auto place = std::ranges::find(from, kernel, [](const Kernel& listed) { return &listed; });
  if (place != from.end()) to.splice(to.end(), from, place);
}

const Kernel& insert_kernel(std::string_view op, std::list<Kernel>& kernels, Kernel kernel) {
  require_in(op, !kernel.name.empty() && kernel.run != nullptr, "a kernel needs a name and a `run` function");
  for (const Kernel& other : kernels) {
    require_in(op, other.name != kernel.name || other.device != kernel.device, "there already is a kernel named \"",
               kernel.name, "\" for this device");
  }
  const auto place = std::ranges::find_if(kernels, [&](const Kernel& other) { return is_tried_before(kernel, other); });
  return *kernels.insert(place, std::move(kernel));
}

// These errors are mostly thrown before main, where the message is all that the user gets.
const Op& register_op(OpRecord record) {
  require_in("define_op", !record.name.empty(), "an op needs a name");
  require_in(record.name, record.infer != nullptr, "define_op needs an `infer` function");
  const std::lock_guard lock(registry().mutex);
  Op& op = entry_of(registry().ops, record.name);
  require_in(record.name, !is_defined(op),
             "an op of this name is already defined, by kiln or by this program. Choose another name, and define an op "
             "once: in a .cpp file, not in a header or on each call");
  std::list<Kernel> trial = op.kernels();  // so that a faulty record leaves nothing behind
  for (const Kernel& kernel : record.kernels) insert_kernel(record.name, trial, kernel);
  for (const Kernel& kernel : record.kernels) insert_kernel(record.name, OpAccess::kernels(op), kernel);
  registry().awaited.erase(record.name);
  registry().awaits_any = !registry().awaited.empty();
  OpAccess::record(op) = std::move(record);
  return op;
}

const Kernel& register_kernel(std::string_view op, Kernel kernel) {
  const std::lock_guard lock(registry().mutex);
  Op& entry = entry_of(registry().ops, op);
  const Kernel& added = insert_kernel(op, OpAccess::kernels(entry), std::move(kernel));
  if (!is_defined(entry)) {
    registry().awaited.emplace(op);
    registry().awaits_any = true;
  }
  return added;
}

}  // namespace

const Op& define_op(OpRecord record) {
  Registration* const library = Registration::current();
  if (library == nullptr) return register_op(std::move(record));
  try {
    return *library->ops.emplace_back(&register_op(record));
  } catch (const Error& error) {
    library->errors.emplace_back(error.what());
    const std::lock_guard lock(registry().mutex);
    Op& stand_in = *registry().retired_ops.emplace_back(OpAccess::make());
    OpAccess::record(stand_in) = std::move(record);
    return stand_in;
  }
}

const Kernel& add_kernel(std::string_view op, Kernel kernel) {
  Registration* const library = Registration::current();
  if (library == nullptr) return register_kernel(op, std::move(kernel));
  try {
    return *library->kernels.emplace_back(op, &register_kernel(op, kernel)).second;
  } catch (const Error& error) {
    library->errors.emplace_back(error.what());
    const std::lock_guard lock(registry().mutex);
    return registry().retired.emplace_back(std::move(kernel));
  }
}

Registration*& Registration::current() {
  thread_local Registration* registration = nullptr;
  return registration;
}

void Registration::check_kernels() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& [op, kernel] : kernels) {
    if (is_defined(entry_of(registry().ops, op))) continue;
    errors.push_back(detail::concat(op, ": there is no such op to take the kernel \"", kernel->name, '"'));
  }
}

void Registration::undo() {
  const std::lock_guard lock(registry().mutex);
  for (const auto& [op, kernel] : displaced) {
    std::list<Kernel>& list = OpAccess::kernels(entry_of(registry().ops, op));
    move_kernel(kernel, registry().retired, list);
    list.sort(is_tried_before);
  }
  for (const auto& [op, kernel] : kernels) {
    std::list<Kernel>& list = OpAccess::kernels(entry_of(registry().ops, op));
    move_kernel(kernel, list, registry().retired);
    if (list.empty()) registry().awaited.erase(op);
  }
  registry().awaits_any = !registry().awaited.empty();
  for (const Op* op : ops) registry().retired_ops.push_back(std::move(registry().ops.extract(op->name()).mapped()));
}

const Op& find_op(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().ops.find(name);
  require(found != registry().ops.end() && is_defined(*found->second), "there is no op named \"", name, "\"");
  return *found->second;
}

std::vector<const Op*> all_ops() {
  const std::lock_guard lock(registry().mutex);
  std::vector<const Op*> ops;
  for (const auto& [name, op] : registry().ops) {
    if (is_defined(*op)) ops.push_back(op.get());
  }
  return ops;
}

void detail::retire_kernel(std::string_view op, std::string_view kernel) {
  const std::lock_guard lock(registry().mutex);
  std::list<Kernel>& kernels = OpAccess::kernels(entry_of(registry().ops, op));
  const auto found = std::find_if(kernels.begin(), kernels.end(), [&](const Kernel& k) { return k.name == kernel; });
  if (found == kernels.end()) return;
  if (Registration* const library = Registration::current()) library->displaced.emplace_back(op, &*found);
  registry().retired.splice(registry().retired.end(), kernels, found);
}

void detail::check_no_kernel_is_stray() {
  if (!registry().awaits_any.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(registry().mutex);
  if (registry().awaited.empty()) return;
  const std::string name = registry().awaited.extract(registry().awaited.begin()).value();
  registry().awaits_any = !registry().awaited.empty();
  fail("add_kernel: the kernel \"", entry_of(registry().ops, name).kernels().front().name, "\" was added to \"", name,
       "\", but no op of that name was defined before the next op ran. Check the spelling, and that the file which "
       "defines it is linked");
}

const Op& detail::unregistered_op(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  return entry_of(registry().unregistered, name);
}

}  // namespace kiln
