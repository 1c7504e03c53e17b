// Makes a recording's calls again, on tensors of the program's own, and this time chooses their kernels.
#include "program.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "kiln/detail/gpu.h"
#include "kiln/detail/number_operands.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"

namespace kiln::detail {
namespace {

Tensor bytes_of(const std::shared_ptr<Storage>& storage) {
  return make_tensor({{static_cast<int64_t>(storage->bytes())}, {1}, 0, DType::u8, storage->device()}, storage);
}

Tensor element_of(const std::shared_ptr<Storage>& storage, DType dtype, int64_t index = 0) {
  return make_tensor({{}, {}, index, dtype, storage->device()}, storage);
}

class Builder final : Tracer {
 public:
  Builder(const Recording& recording, const Variables& variables)
      : recording_(recording), variables_(variables), word_(recording.words.data()) {}

  Program build() && {
    const TracerScope scope(this);
    const NoGrad no_grad;
    for (size_t i = 0; i < recording_.binding.inputs.size(); ++i) add_input(i);
    for (const auto& [storage, fate] : recording_.made) {
      made_.push_back(new_temporary(storage->device(), storage->bytes()));
      if (fate != Recording::Fate::temporary)
        program_.outputs.push_back({bytes_of(made_.back()), fate == Recording::Fate::lent});
    }
    const std::vector<Recording::Context>& contexts = recording_.contexts;
    for (size_t i = 0; i < contexts.size(); ++i)
      add_calls(contexts[i], i + 1 < contexts.size() ? contexts[i + 1].first_call : recording_.calls);
    for (const size_t base : recording_.random_bases) {
      for (const int64_t i : {0, 1}) program_.words.push_back(element_of(made_[base], DType::i64, i));
    }
    program_.draws = recording_.draws;
    return std::move(program_);
  }

 private:
  void adopt(const std::shared_ptr<Storage>& storage) override { program_.temporaries.push_back(storage); }
  Draw next_draw(Device /*device*/) override { fail("a recorded call has its draw already"); }

  void add(const Call& call) override {
    program_.calls.push_back(call);
    program_.origins.push_back(*origin_);
  }

  std::shared_ptr<Storage> new_temporary(Device device, size_t bytes) {
    return program_.temporaries.emplace_back(std::make_shared<Storage>(device, bytes));
  }

  void add_input(size_t i) {
    const Input& input = recording_.binding.inputs[i];
    const Device device = input.storage->device();
    const std::shared_ptr<const Layout>& gaps = recording_.uses[i].gaps;
    std::shared_ptr<Storage>& in_place = program_.in_place.emplace_back();
    if (!variables_.inputs[i]) {
      in_place = std::make_shared<Storage>(device, input.bytes);
      in_place->point_at(input.address());
      inputs_.push_back(bytes_of(in_place));
      return;
    }
    inputs_.push_back(gaps ? empty_strided(gaps->shape, strides_like(gaps->shape, make_tensor(*gaps, input.storage)),
                                           gaps->dtype, device)
                           : bytes_of(new_temporary(device, input.bytes)));
    program_.loads.push_back({i, inputs_.back(), input.is_written, gaps});
  }

  void add_calls(const Recording::Context& context, size_t end) {
    origin_ = &context.origin;
    const ErrorScope module(context.origin.module);
    std::deque<ForceKernel> forced;
    for (const auto& [op, kernel] : context.forced) {
      forced.emplace_back(op->name(), kernel);
      if (std::ranges::count(program_.forced_ops, op) == 0) program_.forced_ops.push_back(op);
    }
    for (size_t call = context.first_call; call < end; ++call) add_call();
  }

  void add_call() {
    const Op& op = *reinterpret_cast<const Op*>(next());
    TensorList inputs(next()), outputs(next());
    for (Tensor& input : inputs) input = next_operand();
    for (Tensor& output : outputs) output = next_operand();
    const int64_t type = next();
    const auto count = static_cast<size_t>(next());
    if (type == Recording::has_numbers) return add_call_with_numbers(op, std::move(inputs), outputs, count);

    const std::span bytes(reinterpret_cast<const std::byte*>(word_), count);
    word_ += Recording::words_for(count);
    Call call = CallAccess::infer(op, std::move(inputs),
                                  CallAccess::put_together(reinterpret_cast<const std::type_info*>(type), bytes));
    // A loaded input without its gaps can lead to other strides, and only an elementwise kernel takes any.
    TensorList& inferred = CallAccess::outputs(call);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (op.record().elementwise || inferred[i].strides() == outputs[i].strides()) {
        inferred[i] = outputs[i];
      } else {
        adopt(impl_of(inferred[i]).storage);
      }
    }
    CallAccess::execute(call);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!inferred[i].is_same(outputs[i])) outputs[i].copy_(inferred[i]);
    }
  }

  void add_call_with_numbers(const Op& op, TensorList inputs, const TensorList& outputs, size_t count) {
    word_ += count;
    const Attrs attrs = attrs_from_numbers(op, inputs, std::span(recording_.binding.numbers).subspan(number_, count));
    Call call = CallAccess::infer(op, std::move(inputs), attrs);
    CallAccess::outputs(call) = outputs;
    TensorList variables(count);
    for (Tensor& variable : variables) {
      const size_t index = number_++;
      if (!variables_.numbers[index]) continue;
      const std::shared_ptr<Storage> word = new_temporary(call.device(), sizeof(int64_t));
      variable = element_of(word, dtype_for_number(call));
      program_.words.push_back(element_of(word, DType::i64));
      program_.numbers.push_back({index, variable.dtype()});
    }
    execute_with(call, variables);
  }

  int64_t next() { return *word_++; }

  Tensor next_operand() {
    const int64_t place = next();
    if (place == 0) return {};
    Layout layout;
    layout.dtype = static_cast<DType>(next());
    layout.offset = next();
    layout.shape = layout.strides = Shape::filled(static_cast<int>(next()), 0);
    for (int64_t& size : layout.shape) size = next();
    for (int64_t& stride : layout.strides) stride = next();
    if (place < 0) {
      layout.device = made_[-1 - place]->device();
      return make_tensor(layout, made_[-1 - place]);
    }
    const auto [input, begin] = recording_.regions[place - 1];
    const TensorImpl& whole = impl_of(inputs_[input]);
    if (variables_.inputs[input] && recording_.uses[input].gaps) return make_tensor(whole, whole.storage);
    layout.offset = static_cast<int64_t>(begin / size_of(layout.dtype));
    layout.device = whole.device;
    return make_tensor(layout, whole.storage);
  }

  const Recording& recording_;
  const Variables& variables_;
  const int64_t* word_;
  size_t number_ = 0;
  const Origin* origin_ = nullptr;
  Program program_;
  TensorList inputs_;
  std::vector<std::shared_ptr<Storage>> made_;
};

}  // namespace

Program make_program(const Recording& recording, const Variables& variables) {
  return Builder(recording, variables).build();
}

uint64_t Program::value_of_word(size_t i, const Binding& binding, RandomState random) const {
  if (i < numbers.size()) return bits_of(binding.numbers[numbers[i].index], numbers[i].dtype);
  return (i - numbers.size()) % 2 == 0 ? random.seed : random.draw;
}

void write_word(const Tensor& word, uint64_t value) {
  if (word.device().is_cpu()) {
    std::memcpy(address_of(word), &value, sizeof(value));
  } else {
    gpu::copy_to_device(address_of(word), &value, sizeof(value), Stream::current(word.device()));
  }
}

}  // namespace kiln::detail
