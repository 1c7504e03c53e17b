#include "cases.h"

#include <regex.h>

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

namespace bench {
namespace {

std::string fill_in(std::string name, const Json& fields) {
  for (size_t open = name.find('{'); open != std::string::npos; open = name.find('{', open)) {
    const size_t close = name.find('}', open);
    if (close == std::string::npos) throw Error("the case name \"" + name + "\" lacks a }");
    const Json value = fields.value(name.substr(open + 1, close - open - 1), Json(""));
    name.replace(open, close + 1 - open, value.is_string() ? value.get<std::string>() : value.dump());
  }
  return name;
}

void expand(Json fields, const Json& lists, size_t depth, std::vector<Case>& cases) {
  if (depth == lists.size()) {
    fields.erase("each");
    fields["name"] = fill_in(fields.at("name"), fields);
    cases.emplace_back(std::move(fields));
    return;
  }
  for (const Json& choice : lists[depth]) {
    Json merged = fields;
    merged.merge_patch(choice);
    expand(std::move(merged), lists, depth + 1, cases);
  }
}

Timing read_timing(const Json& timing) {
  constexpr double mebibyte = 1 << 20;
  return {.calls = timing.at("calls"),
          .replays = timing.at("replays"),
          .least_copies = timing.at("least_copies"),
          .cold_bytes = timing.at("cold_mib").get<double>() * mebibyte,
          .most_bytes = timing.at("most_mib").get<double>() * mebibyte,
          .steps = timing.at("steps"),
          .checked_steps = timing.at("checked_steps")};
}

/// Names hold parentheses and ^, so a filter counts as plain text too, and need not be a valid expression.
bool matches(const std::string& name, const std::string& filter) {
  if (name.find(filter) != std::string::npos) return true;
  regex_t expression;
  if (regcomp(&expression, filter.c_str(), REG_EXTENDED | REG_NOSUB) != 0) return false;
  const bool found = regexec(&expression, name.c_str(), 0, nullptr, 0) == 0;
  regfree(&expression);
  return found;
}

}  // namespace

Case::Case(Json fields) : fields_(std::make_shared<const Json>(std::move(fields))) {}

std::string Case::text(const char* key) const { return fields_->value(key, ""); }
bool Case::flag(const char* key) const { return fields_->value(key, false); }
int64_t Case::integer(const char* key, int64_t fallback) const { return fields_->value(key, fallback); }
int64_t Case::integer(const char* key) const { return fields_->at(key); }
Shape Case::shape() const { return fields_->at("shape").get<std::vector<int64_t>>(); }

DType Case::dtype() const {
  const std::string dtype = fields_->value("dtype", "float32");
  if (dtype == "float32") return DType::f32;
  if (dtype == "float16") return DType::f16;
  if (dtype == "bfloat16") return DType::bf16;
  throw Error("the dtype is \"" + dtype + "\" but must be float32, float16 or bfloat16");
}

Suite read_suite(const std::string& path, const std::string& list, Device device) {
  std::ifstream file(path);
  if (!file) throw Error("cannot read " + path);
  try {
    const Json all = Json::parse(file);
    Suite suite{.timing = read_timing(all.at("timing").at(device.is_cuda() ? "cuda" : "cpu")),
                .streaming = Case(all.at("streaming")),
                .cases = {},
                .mean_bars = all.at("mean_bars").get<std::map<std::string, double>>()};
    for (const Json& entry : all.at(list)) expand(entry, entry.value("each", Json::array()), 0, suite.cases);
    return suite;
  } catch (const Json::exception& error) {
    throw Error(path + ": " + error.what());
  }
}

std::vector<Case> select_cases(const std::vector<Case>& cases, const std::string& filter, Device device) {
  std::vector<Case> selected;
  for (const Case& one : cases) {
    if (!matches(one.name(), filter)) continue;
    if (device.is_cpu() && one.flag("large") && filter.find(one.text("workload")) == std::string::npos) {
      std::cerr << "skipping " << one.name() << ", which takes minutes on a CPU: name it to run it\n";
    } else {
      selected.push_back(one);
    }
  }
  if (selected.empty()) throw Error("no case matches \"" + filter + "\": --list shows their names");
  return selected;
}

}  // namespace bench
