#include "safetensors_header.h"

#include <nlohmann/json.hpp>
#include <set>

#include "kiln/kernel/require.h"
#include "text.h"

namespace kiln::detail {
namespace {

using Json = nlohmann::json;
using Header = SafetensorsHeader;

// Fills the header as the text goes by. A tree of the JSON would cost many times its size before the first check,
// and freeing one allocates, which ends a process that is short of memory.
class HeaderReader final : public nlohmann::json_sax<Json> {
 public:
  explicit HeaderReader(Header& header) : header_(header) {}

  bool null() override { return arrive(Kind::null); }
  bool boolean(bool /*value*/) override { return arrive(Kind::other); }
  bool number_integer(number_integer_t /*value*/) override { return arrive(Kind::other); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return arrive(Kind::other); }
  bool binary(binary_t& /*value*/) override { return arrive(Kind::other); }
  bool start_object(size_t /*elements*/) override { return enter(Kind::object); }
  bool start_array(size_t /*elements*/) override { return enter(Kind::list); }

  bool number_unsigned(number_unsigned_t value) override {
    arrive(Kind::size);
    if (list_ != nullptr) list_->push_back(value);
    return true;
  }

  bool string(string_t& value) override {
    arrive(Kind::text);
    if (depth_ == in_entry && (entry_ == nullptr || field_ == "dtype"))
      (entry_ == nullptr ? header_.metadata[field_] : entry_->dtype) = std::move(value);
    return true;
  }

  bool key(string_t& text) override {
    if (depth_ > in_entry) return true;
    if (!(depth_ == in_header ? start_entry(text) : start_field(text)))
      fail("the header has the key ", excerpt(text), " twice");
    return true;
  }

  bool end_array() override {
    list_ = nullptr;
    --depth_;
    return true;
  }

  bool end_object() override {
    if (depth_-- != in_entry || entry_ == nullptr) return true;
    for (const char* field : {"dtype", "shape", "data_offsets"}) {
      if (!fields_.contains(field)) refuse_field(field);
    }
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("the header is not valid JSON in UTF-8, at its byte ", position);
  }

 private:
  enum class Kind { null, size, text, list, object, other };
  static constexpr size_t in_header = 1, in_entry = 2;  // values of `depth_`

  // These two give whether the key is new.
  bool start_entry(const std::string& name) {
    name_ = name;
    fields_.clear();
    entry_ = nullptr;
    if (name == Header::metadata_key) return !std::exchange(has_metadata_, true);
    const auto [place, is_new] = header_.tensors.try_emplace(name);
    entry_ = &place->second;
    return is_new;
  }
  bool start_field(const std::string& name) {
    field_ = name;
    if (entry_ == nullptr) return !header_.metadata.contains(name);
    return (name != "dtype" && list_of_field() == nullptr) || fields_.insert(name).second;
  }

  std::vector<uint64_t>* list_of_field() const {
    if (field_ == "shape") return &entry_->shape;
    return field_ == "data_offsets" ? &entry_->data_offsets : nullptr;
  }

  // Fails unless a value of this kind may stand here. A field that the format does not name may hold anything.
  bool arrive(Kind kind) {
    require(++values_ <= Header::max_values, "the header holds more than ", Header::max_values, " values");
    if (depth_ == 0) {
      require(kind == Kind::object, "the header is not a JSON object");
    } else if (entry_ == nullptr && depth_ == in_header) {
      require(kind == Kind::object || kind == Kind::null, name_, " must be a JSON object");
    } else if (entry_ == nullptr) {
      if (kind != Kind::text) fail("the metadata ", excerpt(field_), " must be text");
    } else if (depth_ == in_header) {
      if (kind != Kind::object) refuse_field("dtype");
    } else if (field_ == "dtype") {
      if (kind != Kind::text) refuse_field(field_);
    } else if (list_of_field() != nullptr && kind != (depth_ == in_entry ? Kind::list : Kind::size)) {
      refuse_field(field_);
    }
    return true;
  }

  bool enter(Kind kind) {
    arrive(kind);
    if (depth_ == in_entry) list_ = list_of_field();
    require(++depth_ <= Header::max_depth, "the header nests more than ", Header::max_depth, " levels deep");
    return true;
  }

  [[noreturn]] void refuse_field(std::string_view field) const {
    fail("tensor ", excerpt(name_), ": \"", field, "\" must be ",
         field == "dtype" ? "given as text" : "a list of whole numbers, none negative");
  }

  Header& header_;
  size_t depth_ = 0, values_ = 0;
  bool has_metadata_ = false;
  std::string name_, field_;               // the latest keys of the header and of its entry
  std::set<std::string> fields_;           // those of the three that the entry has so far
  Header::Entry* entry_ = nullptr;         // null in the metadata
  std::vector<uint64_t>* list_ = nullptr;  // null outside a shape and offsets
};

}  // namespace

SafetensorsHeader SafetensorsHeader::parse(const std::string& text) {
  Header header;
  HeaderReader reader(header);
  Json::sax_parse(text, &reader);
  return header;
}

std::string SafetensorsHeader::to_json() const {
  Json json = Json::object();
  for (const auto& [key, value] : metadata) json[metadata_key][key] = value;
  for (const auto& [name, entry] : tensors) {
    Json& fields = json[name];
    fields["dtype"] = entry.dtype;
    fields["shape"] = entry.shape;
    fields["data_offsets"] = entry.data_offsets;
  }
  return json.dump();
}

}  // namespace kiln::detail
