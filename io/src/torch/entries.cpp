#include "entries.h"

#include <algorithm>
#include <array>
#include <optional>

#include "src/format.h"
#include "src/table/cell.h"
#include "src/text.h"

namespace kiln::detail::pickle {
namespace {

// A value that is shared counts each time that it is reached, so a small file cannot unfold into a huge one.
constexpr size_t max_depth = 64, max_entries = 4'000'000, max_text_bytes = size_t{256} << 20, max_tensors = 250'000;

enum class Role {
  dict,     // its items, after those of a first argument that is a dict or a list of pairs
  wrapper,  // stands for its first argument
  typed,    // a tensor that has attributes or a class of its own
  tensor,
  device,
  bytes,
  unused,  // only as an argument of another
};

struct Maker {
  std::string_view name;
  Role role;
};

// With the storages and dtypes, these are all that a file may name.
constexpr std::array<Maker, 28> makers{{
    {"collections.OrderedDict", Role::dict},
    {"collections.defaultdict", Role::dict},
    {"collections.Counter", Role::dict},
    {"torch._utils._rebuild_tensor", Role::tensor},
    {"torch._utils._rebuild_tensor_v2", Role::tensor},
    {"torch._utils._rebuild_tensor_v3", Role::tensor},
    {"torch._tensor._rebuild_from_type", Role::typed},
    {"torch._tensor._rebuild_from_type_v2", Role::typed},
    {"torch._utils._rebuild_parameter", Role::wrapper},
    {"torch._utils._rebuild_parameter_with_state", Role::wrapper},
    {"torch.nn.parameter.Parameter", Role::wrapper},
    {"torch.autograd.variable.Variable", Role::wrapper},
    {"torch.jit._pickle.restore_type_tag", Role::wrapper},  // these three come from LibTorch's pickle_save
    {"torch.jit._pickle.build_tensorlist", Role::wrapper},
    {"torch.jit._pickle.build_intlist", Role::wrapper},
    {"torch.Size", Role::wrapper},
    {"builtins.set", Role::wrapper},
    {"builtins.frozenset", Role::wrapper},
    {"torch.device", Role::device},
    {"_codecs.encode", Role::bytes},
    {"builtins.bytes", Role::bytes},
    {"builtins.bytearray", Role::bytes},
    {"torch.Tensor", Role::unused},
    {"builtins.dict", Role::unused},  // these are the usual factories of a defaultdict
    {"builtins.list", Role::unused},
    {"builtins.float", Role::unused},
    {"builtins.int", Role::unused},
    {"builtins.long", Role::unused},
}};

const Maker* known_maker(std::string_view name) {
  const auto* found = std::ranges::find(makers, name, &Maker::name);
  return found == makers.end() ? nullptr : found;
}

bool has_role(const Value& value, Role role) {
  const Maker* maker = value.kind == Kind::call ? known_maker(maker_of(value)) : nullptr;
  return maker != nullptr && maker->role == role;
}

bool is_dtype_name(std::string_view name) {
  constexpr std::array<std::string_view, 6> kinds{"float", "bfloat", "int", "uint", "bool", "complex"};
  if (!consume(name, "torch.")) return false;
  return std::ranges::any_of(kinds, [&](std::string_view kind) {
    return name.starts_with(kind) && (name == "bool" || (name.size() > kind.size() && is_digit(name[kind.size()])));
  });
}

// The value inside any wrappers.
const Value& unwrapped(const Value& outer) {
  constexpr size_t most_wrappers = 3;
  const Value* value = &outer;
  for (size_t depth = 0; depth < most_wrappers && has_role(*value, Role::wrapper); ++depth) {
    const Value& first = argument(*value, 0);
    const bool is_in_state = first.kind == Kind::none && value->state != nullptr && !value->state->items.empty();
    value = is_in_state ? value->state->items[0] : &first;  // as before PyTorch 0.4
  }
  return *value;
}

bool is_tensor(const Value& value) {
  if (!has_role(value, Role::typed)) return has_role(value, Role::tensor);
  const Maker* inner = known_maker(argument(value, 0).text);
  return inner != nullptr && inner->role == Role::tensor && known_maker(argument(value, 1).text) != nullptr;
}

std::optional<std::string> plain_text(const Value& value) {
  switch (value.kind) {
    case Kind::none: return "None";
    case Kind::boolean: return value.integer != 0 ? "True" : "False";
    case Kind::integer: return std::to_string(value.integer);
    case Kind::real: return csv::real_cell(value.real);
    case Kind::text: return value.text;
    case Kind::global: return is_dtype_name(value.text) ? std::optional(value.text) : std::nullopt;
    default: break;
  }
  if (!has_role(value, Role::device)) return std::nullopt;
  const Value& index = argument(value, 1);
  return argument(value, 0).text + (index.kind == Kind::integer ? ':' + std::to_string(index.integer) : "");
}

// The name of an object that is neither a tensor nor plain data; empty for any other value.
std::string_view object_name(const Value& value) {
  if (is_tensor(value) || has_role(value, Role::device) || has_role(value, Role::bytes)) return {};
  if (has_role(value, Role::typed)) {
    const bool has_own_class = known_maker(argument(value, 1).text) == nullptr;
    const std::string& name = argument(value, has_own_class ? 1 : 0).text;
    if (!name.empty()) return name;
  }
  if (value.kind == Kind::global) return is_dtype_name(value.text) ? std::string_view() : value.text;
  if (value.kind != Kind::call && value.kind != Kind::persistent) return {};
  const std::string_view name = value.kind == Kind::call ? maker_of(value) : argument(value, 1).text;
  return name.empty() ? "an object with no name" : name;
}

[[noreturn]] void refuse_object(const std::string& place, std::string_view name) {
  const auto is_about = [&](std::string_view word) { return name.find(word) != std::string_view::npos; };
  const char* const remedy = is_about("_sparse_")   ? "; a sparse tensor needs to_dense() first"
                             : is_about("_qtensor") ? "; a quantized tensor needs dequantize() first"
                             : is_about("_meta_")   ? "; a tensor on the meta device has no values"
                             : is_about("numpy.")   ? "; NumPy's values need torch.tensor() or float() first"
                                                    : "";
  fail(place, ' ', excerpt(name), ", and kiln reads only tensors, numbers, text, and dicts and lists of those. ",
       "Save a state_dict, as in torch.save(model.state_dict(), path), or choose a part of the file with the option ",
       "prefix", remedy);
}

// Visits each value that is no container, with its name.
class Walk {
 public:
  using Visit = std::function<void(const std::string& name, const Value& value)>;

  Walk(const Value& root, Visit visit) : visit_(std::move(visit)) { enter(root, 0); }

 private:
  void enter(const Value& outer, size_t depth) {
    if (depth > max_depth)
      fail("the entry ", excerpt(name_), " holds itself, or is past the limit of ", max_depth, " levels");
    const Value& value = unwrapped(outer);
    text_bytes_ += name_.size() + value.text.size() + argument(value, 0).text.size();
    require(++entries_ <= max_entries && text_bytes_ <= max_text_bytes, "the file may have ", max_entries,
            " entries at most, with ", max_text_bytes >> 20, " MiB of names and text");
    if (value.kind == Kind::list || value.kind == Kind::tuple) {
      for (size_t i = 0; i < value.items.size(); ++i) enter_child(std::to_string(i), *value.items[i], depth);
    } else if (value.kind == Kind::dict || has_role(value, Role::dict)) {
      const Value& given = argument(value, 0);
      if (given.kind == Kind::dict) enter_pairs(given.items, depth);
      if (given.kind == Kind::list) {  // as Python 2 writes an OrderedDict
        for (const Value* pair : given.items) {
          require(pair->items.size() == 2, "torch.save's pickle is damaged: a dict is not made of pairs");
          enter_pairs(pair->items, depth);
        }
      }
      enter_pairs(value.items, depth);
    } else {
      if (depth == 0) name_ = Format::unnamed;
      visit_(name_, value);
    }
  }

  void enter_pairs(const std::vector<Value*>& items, size_t depth) {
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const std::optional<std::string> key = plain_text(*items[i]);
      enter_child(key.value_or("?"), key ? *items[i + 1] : odd_key_, depth);
    }
  }

  void enter_child(const std::string& key, const Value& child, size_t depth) {
    const size_t length = name_.size();
    name_.append(depth > 0 ? "." : "").append(key);
    enter(child, depth + 1);
    name_.resize(length);
  }

  const Value odd_key_{.kind = Kind::global, .text = "a key that is neither text nor a number"};
  Visit visit_;
  std::string name_;
  size_t entries_ = 0, text_bytes_ = 0;
};

// A first walk keeps nothing, so that a file past the limits is refused quickly.
void visit_entries(const Value& root, const Walk::Visit& visit) {
  size_t tensors = 0;
  const Walk counting(root, [&](const std::string& /*name*/, const Value& value) {
    require(!is_tensor(value) || ++tensors <= max_tensors, "the file may have ", max_tensors, " tensors at most");
  });
  const Walk visiting(root, visit);
}

}  // namespace

// Before PyTorch 1.6, the class of a module is persistent, and described as ("module", class, file, source).
std::string_view maker_of(const Value& value) {
  if (value.kind != Kind::call) return {};
  const Value& callee = value.callee->kind == Kind::persistent ? argument(*value.callee, 1) : *value.callee;
  return callee.kind == Kind::global ? callee.text : std::string_view();
}

const Value& argument(const Value& value, size_t index) {
  static const Value none{Kind::none};
  return value.arguments != nullptr && index < value.arguments->items.size() ? *value.arguments->items[index] : none;
}

std::map<std::string, const Value*> tensor_entries(const Reader& reader, const Value& root,
                                                   const io::LoadOptions& options) {
  const std::set<std::string> wanted(options.names.begin(), options.names.end());
  std::map<std::string, const Value*> tensors;
  visit_entries(root, [&](const std::string& name, const Value& value) {
    const bool is_chosen = wanted.empty() ? name.starts_with(options.prefix) : wanted.contains(name);
    if (const std::string_view object = object_name(value); is_chosen && !object.empty())
      refuse_object(&value == &root ? "the file holds" : "the entry " + excerpt(name) + " is", object);
    if (!is_tensor(value)) return;
    if (!tensors.emplace(name, &value).second && is_chosen) fail("two tensors have the name ", excerpt(name));
  });
  // An object may also hide where no entry is, such as in a tensor's attributes.
  for (const Value* global : reader.globals()) {
    const std::string& name = global->text;
    const bool is_storage = name.starts_with("torch.") && name.ends_with("Storage");
    if (wanted.empty() && options.prefix.empty() && known_maker(name) == nullptr && !is_storage && !is_dtype_name(name))
      refuse_object("the file names", name);
  }
  const std::set<std::string> picked = pick(keys_of(tensors), options.names);
  require_under_prefix(keys_of(tensors), options.prefix);
  std::erase_if(tensors, [&](const auto& entry) {
    return !picked.contains(entry.first) || !entry.first.starts_with(options.prefix);
  });
  for (const auto& entry : tensors) {
    if (!is_utf8(entry.first)) fail("the name ", excerpt(entry.first), " is not valid UTF-8");
  }
  return tensors;
}

const Value* tensor_arguments(const Value& tensor) {
  return has_role(tensor, Role::typed) ? &argument(tensor, 2) : tensor.arguments;
}

io::Metadata plain_entries(const Value& root) {
  io::Metadata entries;
  visit_entries(root, [&](const std::string& name, const Value& value) {
    std::optional<std::string> text = plain_text(value);
    if (text && is_utf8(name) && is_utf8(*text)) entries.emplace(name, std::move(*text));
  });
  return entries;
}

}  // namespace kiln::detail::pickle
