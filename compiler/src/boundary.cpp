#include "boundary.h"

namespace kiln::detail {
namespace {

/// An input's elements, over a storage of their own whose version nobody reads.
Tensor elements_of(const std::shared_ptr<Storage>& storage, size_t begin, Layout layout) {
  const auto alias = std::make_shared<Storage>(storage->device(), span_bytes(layout));
  alias->borrow(storage, begin);
  layout.offset = 0;
  return make_tensor(layout, alias);
}

}  // namespace

Boundary::Boundary(const Program& program, std::optional<Device> gpu) : program_(program) {
  const auto add = [&](const Tensor& ours, bool is_one_run) {
    transfers_.push_back({.bytes = ours.device() == gpu && is_one_run ? ours.nbytes() : 0});
  };
  for (const Program::Load& load : program.loads) add(load.tensor, !load.gaps);
  for (const Tensor& word : program.words) add(word, true);
  load_count_ = transfers_.size();
  for (const Program::Load& load : program.loads) {
    if (load.is_written) add(load.tensor, !load.gaps);
  }
  for (const Program::Output& output : program.outputs) {
    if (!output.is_lent) add(output.bytes, true);
  }
}

/// Calls `visit(transfer's place, our tensor, its gaps, the caller's storage, first byte in that)`.
template <class Visit>
void Boundary::for_each_store(const Binding& binding, const Visit& visit) const {
  size_t next = load_count_;
  for (const Program::Load& load : program_.loads) {
    const Input& input = binding.inputs[load.input];
    if (load.is_written) visit(next++, load.tensor, load.gaps.get(), input.storage, input.begin);
  }
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    if (!program_.outputs[i].is_lent) visit(next++, program_.outputs[i].bytes, nullptr, binding.outputs[i], 0);
  }
}

void Boundary::clear() {
  for (gpu::Transfer& transfer : transfers_) transfer = {.bytes = transfer.bytes};
}

void Boundary::load(const Binding& binding, RandomState random, bool is_in_graph) {
  clear();
  auto next = transfers_.begin();
  for (const Program::Load& load : program_.loads) {
    const Input& input = binding.inputs[load.input];
    if (gpu::Transfer& transfer = *next++; is_in_graph && transfer.bytes > 0) {
      transfer.to = address_of(load.tensor);
      transfer.from = input.address();
    } else if (load.gaps) {
      load.tensor.copy_(elements_of(input.storage, input.begin, *load.gaps));
    } else {
      copy_bytes(storage_of(load.tensor), 0, *input.storage, input.begin, input.bytes);
    }
  }
  for (size_t i = 0; i < program_.words.size(); ++i) {
    const uint64_t value = program_.value_of_word(i, binding, random);
    if (gpu::Transfer& transfer = *next++; is_in_graph && transfer.bytes > 0) {
      transfer.to = address_of(program_.words[i]);
      transfer.word = value;
    } else {
      write_word(program_.words[i], value);
    }
  }
  if (!is_in_graph) return;
  for_each_store(binding, [&](size_t i, const Tensor& ours, const Layout*, const auto& theirs, size_t begin) {
    if (transfers_[i].bytes == 0) return;
    theirs->record_use(Stream::current(theirs->device()));
    transfers_[i].to = theirs->data() + begin;
    transfers_[i].from = address_of(ours);
  });
}

void Boundary::store(const Binding& binding) const {
  for_each_store(binding, [&](size_t i, const Tensor& ours, const Layout* gaps, const auto& theirs, size_t begin) {
    if (transfers_[i].to != nullptr) return;
    if (gaps != nullptr) {
      elements_of(theirs, begin, *gaps).copy_(ours);
    } else {
      copy_bytes(*theirs, begin, storage_of(ours), 0, ours.nbytes());
    }
  });
}

}  // namespace kiln::detail
