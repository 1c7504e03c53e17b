// Writes an ONNX file through the structs that protobuf-c generates from ONNX's own onnx.proto.
#include "kiln/detail/onnx_file.h"

#include "file_errors.h"
#include "format.h"

#ifdef KILN_WITH_ONNX
#include <onnx.pb-c.h>

#include <exception>
#include <filesystem>
#include <memory>
#include <optional>

#include "atomic_file.h"
#include "kiln/detail/tensor_access.h"
#endif

namespace kiln::detail {

void check_onnx_path(const std::string& path) {
  on_file("export_onnx", path, [&] {
    require(
        can_save_onnx(),
        "this kiln was built without ONNX. Install libonnx-dev, libprotobuf-c-dev and protobuf-c-compiler, as ./dev "
        "does, and build it again");
    refuse_other_extensions(path, {".onnx", ".pb"});
  });
}

#ifndef KILN_WITH_ONNX

bool can_save_onnx() { return false; }

void save_onnx(const std::string& path, const OnnxModel& /*model*/, size_t /*most_bytes*/) { check_onnx_path(path); }

#else

namespace {

/// The version of the file's format that goes with `onnx_opset`.
constexpr int64_t format_version = 8;

int32_t element_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return ONNX__TENSOR_PROTO__DATA_TYPE__DOUBLE;
    case DType::f32: return ONNX__TENSOR_PROTO__DATA_TYPE__FLOAT;
    case DType::f16: return ONNX__TENSOR_PROTO__DATA_TYPE__FLOAT16;
    case DType::bf16: return ONNX__TENSOR_PROTO__DATA_TYPE__BFLOAT16;
    case DType::i64: return ONNX__TENSOR_PROTO__DATA_TYPE__INT64;
    case DType::i32: return ONNX__TENSOR_PROTO__DATA_TYPE__INT32;
    case DType::u8: return ONNX__TENSOR_PROTO__DATA_TYPE__UINT8;
    default: return ONNX__TENSOR_PROTO__DATA_TYPE__BOOL;
  }
}

/// Makes the messages, which only point at their parts, and keeps those alive. The model must outlive it.
class Messages {
 public:
  Onnx__ModelProto* of(const OnnxModel& model) {
    auto* const graph = make(onnx__graph_proto__init);
    graph->name = of("model");
    fill(graph->n_input, graph->input, model.inputs);
    fill(graph->n_output, graph->output, model.outputs);
    fill(graph->n_initializer, graph->initializer, model.constants);
    fill(graph->n_node, graph->node, model.nodes);

    auto* const opset = make(onnx__operator_set_id_proto__init);
    opset->domain = of("");
    set(opset->has_version, opset->version, onnx_opset);

    auto* const message = make(onnx__model_proto__init);
    set(message->has_ir_version, message->ir_version, format_version);
    message->n_opset_import = 1;
    message->opset_import = keep(opset);
    message->producer_name = of("kiln");
    message->graph = graph;
    return message;
  }

  /// Makes a tensor say that its elements lie in another file.
  void point_outside(Onnx__TensorProto& tensor, const std::string& file, uint64_t offset) {
    const std::vector<Entry> entries = {
        {"location", file}, {"offset", std::to_string(offset)}, {"length", std::to_string(tensor.raw_data.len)}};
    fill(tensor.n_external_data, tensor.external_data, entries);
    set(tensor.has_data_location, tensor.data_location, ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL);
    tensor.has_raw_data = 0;
  }

 private:
  struct Entry {
    std::string key, value;
  };

  template <class T>
  T* keep(T value) {
    return static_cast<T*>(kept_.emplace_back(std::make_shared<T>(std::move(value))).get());
  }
  template <class T>
  T* make(void (*init)(T*)) {
    T* const message = keep(T{});
    init(message);
    return message;
  }
  template <class T>
  static void set(protobuf_c_boolean& is_set, T& field, const std::type_identity_t<T>& value) {
    is_set = 1;
    field = value;
  }
  /// Sets a repeated field.
  template <class T, class Items>
  void fill(size_t& count, T*& field, const Items& items) {
    std::vector<T>& list = *keep(std::vector<T>());
    for (const auto& item : items) list.push_back(of(item));
    count = list.size();
    field = list.data();
  }

  static int64_t of(int64_t number) { return number; }
  char* of(const char* text) { return keep(std::string(text))->data(); }
  char* of(const std::string& text) { return of(text.c_str()); }

  Onnx__StringStringEntryProto* of(const Entry& entry) {
    auto* const message = make(onnx__string_string_entry_proto__init);
    message->key = of(entry.key);
    message->value = of(entry.value);
    return message;
  }

  Onnx__TensorShapeProto__Dimension* of(const std::variant<int64_t, std::string>& size) {
    auto* const message = make(onnx__tensor_shape_proto__dimension__init);
    if (const auto* name = std::get_if<std::string>(&size)) {
      message->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM;
      message->dim_param = of(*name);
    } else {
      message->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
      message->dim_value = std::get<int64_t>(size);
    }
    return message;
  }

  Onnx__ValueInfoProto* of(const OnnxPort& port) {
    auto* const tensor = make(onnx__type_proto__tensor__init);
    set(tensor->has_elem_type, tensor->elem_type, element_type(port.dtype));
    tensor->shape = make(onnx__tensor_shape_proto__init);
    fill(tensor->shape->n_dim, tensor->shape->dim, port.sizes);

    auto* const message = make(onnx__value_info_proto__init);
    message->name = of(port.name);
    message->type = make(onnx__type_proto__init);
    message->type->value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
    message->type->tensor_type = tensor;
    return message;
  }

  Onnx__TensorProto* of(const std::pair<std::string, Tensor>& constant) {
    const auto& [name, tensor] = constant;
    auto* const message = make(onnx__tensor_proto__init);
    message->name = of(name);
    fill(message->n_dims, message->dims, tensor.shape());
    set(message->has_data_type, message->data_type, element_type(tensor.dtype()));
    set(message->has_raw_data, message->raw_data, {tensor.nbytes(), reinterpret_cast<uint8_t*>(address_of(tensor))});
    return message;
  }

  Onnx__AttributeProto* of(const OnnxAttributes::value_type& attribute) {
    const auto& [name, value] = attribute;
    auto* const message = make(onnx__attribute_proto__init);
    message->name = of(name);
    message->has_type = 1;
    if (const auto* real = std::get_if<double>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT;
      set(message->has_f, message->f, static_cast<float>(*real));
    } else if (const auto* text = std::get_if<std::string>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__STRING;
      set(message->has_s, message->s, {text->size(), reinterpret_cast<uint8_t*>(of(*text))});
    } else if (const auto* list = std::get_if<Shape>(&value)) {
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS;
      fill(message->n_ints, message->ints, *list);
    } else {
      const auto* dtype = std::get_if<DType>(&value);
      message->type = ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT;
      set(message->has_i, message->i, dtype != nullptr ? element_type(*dtype) : std::get<int64_t>(value));
    }
    return message;
  }

  Onnx__NodeProto* of(const OnnxNode& node) {
    auto* const message = make(onnx__node_proto__init);
    message->name = of(node.outputs[0]);
    message->op_type = of(node.type);
    fill(message->n_input, message->input, node.inputs);
    fill(message->n_output, message->output, node.outputs);
    fill(message->n_attribute, message->attribute, node.attributes);
    return message;
  }

  std::vector<std::shared_ptr<void>> kept_;
};

/// Takes a message's bytes from protobuf-c, which gives a few at a time, and through which no exception may pass.
class MessageWriter : ProtobufCBuffer {
 public:
  explicit MessageWriter(AtomicFile& file) : ProtobufCBuffer{take}, file_(file) {}

  void write(const Onnx__ModelProto& model) {
    onnx__model_proto__pack_to_buffer(&model, this);
    if (failure_ != nullptr) std::rethrow_exception(failure_);
  }

 private:
  static void take(ProtobufCBuffer* buffer, size_t count, const uint8_t* bytes) {
    auto& writer = static_cast<MessageWriter&>(*buffer);
    try {
      if (writer.failure_ == nullptr) writer.file_.write(bytes, count);
    } catch (...) {
      writer.failure_ = std::current_exception();
    }
  }

  AtomicFile& file_;
  std::exception_ptr failure_;
};

/// Small constants stay, since programs read those that give shapes before they open any other file.
void move_constants(Messages& messages, const Onnx__GraphProto& graph, AtomicFile& data, const std::string& name) {
  constexpr size_t least_bytes = 1024, page = 4096;
  for (size_t i = 0; i < graph.n_initializer; ++i) {
    Onnx__TensorProto& tensor = *graph.initializer[i];
    if (tensor.raw_data.len < least_bytes) continue;
    const uint64_t offset = (data.size() + page - 1) / page * page;  // so that it can be mapped
    data.write_at(offset, tensor.raw_data.data, tensor.raw_data.len);
    messages.point_outside(tensor, name, offset);
  }
}

}  // namespace

bool can_save_onnx() { return true; }

void save_onnx(const std::string& path, const OnnxModel& model, size_t most_bytes) {
  check_onnx_path(path);
  on_file("export_onnx", path, [&] {
    Messages messages;
    const Onnx__ModelProto& message = *messages.of(model);
    size_t bytes = onnx__model_proto__get_packed_size(&message);
    AtomicFile file(path);
    std::optional<AtomicFile> data;
    if (bytes > most_bytes) {
      const std::string name = std::filesystem::path(path).filename().string() + ".data";
      move_constants(messages, *message.graph, data.emplace(path + ".data"), name);
      bytes = onnx__model_proto__get_packed_size(&message);
    }
    require(bytes <= most_bytes, "the model has ", bytes, " bytes without its weights, but may have ", most_bytes);
    MessageWriter(file).write(message);
    if (data) data->commit();
    file.commit();
  });
}

#endif

}  // namespace kiln::detail
