// Weights that are split over several files, the shards. Their index is JSON, such as model.safetensors.index.json,
// whose "weight_map" gives each tensor's file: {"weight_map": {"head.bias": "model-00002-of-00002.safetensors"}}.
#include <algorithm>
#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <tuple>

#include "file_errors.h"
#include "format.h"
#include "safetensors_header.h"
#include "text.h"

namespace kiln::detail {
namespace {

using Json = nlohmann::json;
using IndexLimits = SafetensorsHeader;
using WeightMap = std::map<std::string, std::string>;

bool is_json_object(std::string_view head) {
  consume(head, "\uFEFF");
  const size_t first = head.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && head[first] == '{';
}

std::string read_text(InputFile& file) {
  std::string text;
  std::array<char, 1 << 16> chunk;
  while (const size_t count = file.read_up_to(chunk.data(), chunk.size())) {
    text.append(chunk.data(), count);
    require(text.size() <= IndexLimits::max_bytes, "the file is JSON, and an index of shards may have ",
            IndexLimits::max_bytes, " bytes at most");
  }
  return text;
}

// The entries are taken as they go by, since a parsed object keeps only one of two equal keys.
WeightMap read_weight_map(InputFile& file) {
  using Event = Json::parse_event_t;
  WeightMap map;
  std::string section, name;
  size_t values = 0;
  const auto visit = [&](int depth, Event event, const Json& value) {
    require(static_cast<size_t>(depth) <= IndexLimits::max_depth && ++values <= IndexLimits::max_values,
            "the file is JSON, and an index of shards may have ", IndexLimits::max_depth, " levels and ",
            IndexLimits::max_values, " values at most");
    if (event == Event::key) {
      (depth == 1 ? section : name) = value.get<std::string>();
    } else if (section == "weight_map" && depth == 1) {
      require(event == Event::object_start || event == Event::object_end, "\"weight_map\" must be a JSON object");
    } else if (section == "weight_map" && depth == 2) {
      if (event != Event::value || !value.is_string()) fail("the index gives no file's name for ", excerpt(name));
      if (!map.emplace(name, value.get<std::string>()).second) fail("the index lists ", excerpt(name), " twice");
    }
    return event != Event::value && event != Event::object_end && event != Event::array_end;  // nothing is kept
  };
  try {
    std::ignore = Json::parse(read_text(file), visit);
  } catch (const Json::exception&) {
    fail("the file starts as JSON, but is not one valid JSON object in UTF-8");
  }
  require(!map.empty(), "the file is JSON, but not an index of shards: it lists no tensor under \"weight_map\"");
  return map;
}

// By its name alone: a download cache keeps links to its files in the index's folder.
bool stays_inside(const std::string& shard) {
  const std::filesystem::path path(shard);
  return !shard.empty() && shard.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

StateDict read_shard(const std::string& path, const std::vector<std::string>& names) {
  InputFile file(path);
  const Format& format = format_of(file);
  const std::array kinds{&safetensors_format, &npz_format, &torch_format, &old_torch_format};
  require(std::ranges::find(kinds, &format) != kinds.end(), "its format is ", format.name,
          ", but a shard is safetensors, .npz or torch.save's");
  return read_arrays(format, file, {.names = names});
}

StateDict read_shards(InputFile& file, const io::LoadOptions& options) {
  const WeightMap map = read_weight_map(file);
  std::map<std::string, std::vector<std::string>> shards;
  for (const std::string& name : pick(keys_of(map), options.names)) {
    const std::string& shard = map.at(name);
    if (!stays_inside(shard)) fail("the shard ", excerpt(shard), " is not a file inside the index's folder");
    shards[shard].push_back(name);
  }

  const std::filesystem::path folder = std::filesystem::path(file.path()).parent_path();
  StateDict tensors;
  const auto add = [&](const std::string& shard, const std::vector<std::string>& names) {
    StateDict part = read_shard(folder / shard, options.names.empty() ? options.names : names);
    for (const std::string& name : names) {
      if (!part.contains(name)) fail("it lacks ", excerpt(name), ", which the index puts in it");
      tensors.insert(part.extract(name));
    }
    if (part.empty()) return;
    const std::string& extra = part.begin()->first;
    fail("it holds ", excerpt(extra), ", which the index ",
         map.contains(extra) ? "puts in " + excerpt(map.at(extra)) : "does not list");
  };
  for (const auto& shard : shards)
    with_prefix([&] { add(shard.first, shard.second); }, "shard ", excerpt(shard.first), ": ");
  return tensors;
}

}  // namespace

constinit const Format shards_format{
    .name = "a JSON index of shards", .recognises = is_json_object, .read = read_shards};

}  // namespace kiln::detail
