// How a Recorder writes down calls. What it makes of them at the end is in recorder_end.cpp.
#include "recorder.h"

#include <algorithm>
#include <cstring>

#include "kiln/detail/lending.h"
#include "kiln/detail/number_operands.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

/// An operand is sought among this many of its storage's latest regions. One that is missed only gets a second.
constexpr int searched_spans = 8;

}  // namespace

Recorder::Recorder(std::shared_ptr<RuleCompiler> rule_compiler, const Room& room) {
  rule_compiler_ = std::move(rule_compiler);
  recording_.words.reserve(room.words);
  recording_.contexts.reserve(room.contexts);
  recording_.made.reserve(room.made);
  spans_.reserve(room.spans);
  outsides_.reserve(room.spans);
  outside_of_.reserve(room.spans);
}

bool Recorder::is_made_here(const Storage& storage) const {
  const auto index = static_cast<size_t>(storage.trace_index);
  return index < recording_.made.size() && recording_.made[index].storage.get() == &storage;
}

void Recorder::adopt(const std::shared_ptr<Storage>& storage) {
  storage->trace_index = static_cast<int>(recording_.made.size());
  recording_.made.push_back({storage});
}

long Recorder::references_to(const Storage& storage) const { return is_made_here(storage) ? 1 : 0; }

void Recorder::expect_to_move(const Tensor& tensor) {
  if (tensor.defined() && !is_made_here(storage_of(tensor))) moving_.push_back(&storage_of(tensor));
}

bool Recorder::defer(const Call& call) {
  std::vector<int64_t>& words = recording_.words;
  const size_t word_count = words.size(), number_count = recording_.binding.numbers.size();
  try {
    add_context();
    const auto op = reinterpret_cast<intptr_t>(&call.op());
    words.insert(words.end(), {op, std::ssize(call.inputs()), std::ssize(call.outputs())});
    for (size_t i = 0; i < call.inputs().size(); ++i) add_operand(call.inputs()[i], call.writes(i));
    for (const Tensor& output : call.outputs()) add_operand(output, true);
    add_attributes(call);
    recording_.hash_of_ops = recording_.hash_of_ops * 31 + static_cast<uint64_t>(op);
  } catch (...) {  // the step may catch it, and go on
    words.resize(word_count);
    recording_.binding.numbers.resize(number_count);
    throw;
  }
  ++recording_.calls;
  return true;
}

void Recorder::add_context() {
  std::vector<Recording::Context>& contexts = recording_.contexts;
  if (contexts.empty() || !contexts.back().origin.is_current() || contexts.back().forced != forced_kernels())
    contexts.push_back({recording_.calls, Origin::current(), forced_kernels()});
}

void Recorder::add_operand(const Tensor& tensor, bool is_written) {
  std::vector<int64_t>& words = recording_.words;
  if (!tensor.defined()) return words.push_back(0);
  const TensorImpl& impl = impl_of(tensor);
  const bool is_made = is_made_here(*impl.storage);
  const int rank = impl.shape.rank();
  int64_t operand[4 + 2 * max_rank];
  operand[0] = is_made ? -1 - impl.storage->trace_index : 1 + static_cast<int64_t>(span_of(impl, is_written));
  operand[1] = static_cast<int64_t>(impl.dtype);
  operand[2] = is_made ? impl.offset : 0;
  operand[3] = rank;
  for (int dim = 0; dim < rank; ++dim) {
    operand[4 + dim] = impl.shape.begin()[dim];
    operand[4 + rank + dim] = impl.strides.begin()[dim];
  }
  words.insert(words.end(), operand, operand + 4 + 2 * rank);
}

void Recorder::add_attributes(const Call& call) {
  std::vector<int64_t>& words = recording_.words;
  std::vector<Scalar>& numbers = recording_.binding.numbers;
  const size_t first = numbers.size();
  if (take_numbers(call, numbers)) {
    words.insert(words.end(), {Recording::has_numbers, static_cast<int64_t>(numbers.size() - first)});
    for (size_t i = first; i < numbers.size(); ++i) words.push_back(static_cast<int64_t>(numbers[i].dtype()));
    return;
  }
  const auto [type, bytes] = CallAccess::take_apart(CallAccess::attrs(call));
  words.insert(words.end(), {reinterpret_cast<intptr_t>(type), std::ssize(bytes)});
  const size_t end = words.size();
  words.resize(end + Recording::words_for(bytes.size()));
  std::memcpy(words.data() + end, bytes.data(), bytes.size());
}

size_t Recorder::span_of(const TensorImpl& tensor, bool is_written) {
  auto known = outside_of_.find(tensor.storage.get());
  if (known == outside_of_.end()) {
    require(tensor.storage->has_memory(), "a tensor has no values: it was made in a compiled step that failed");
    outsides_.push_back({{.storage = tensor.storage, .version = tensor.storage->version()}});
    known = outside_of_.emplace(tensor.storage.get(), outsides_.size() - 1).first;
  }
  Outside& outside = outsides_[known->second];
  outside.whole.is_written |= is_written;

  const size_t element = size_of(tensor.dtype), bytes = span_bytes(tensor);
  const size_t begin = bytes == 0 ? 0 : tensor.offset * element;
  const bool has_gaps = tensor.shape.numel() * element < bytes;
  for (int i = outside.last_span, tries = 0; i >= 0 && tries < searched_spans; i = spans_[i].previous, ++tries) {
    const Span& span = spans_[i];
    const bool lies_alike = span.gaps == nullptr ? !has_gaps : *span.gaps == tensor;
    if (span.begin == begin && span.bytes == bytes && lies_alike) return i;
  }
  spans_.push_back({known->second, begin, bytes, outside.last_span,
                    has_gaps ? std::make_shared<const Layout>(tensor) : nullptr,
                    has_gaps ? 0 : fingerprint(*tensor.storage, begin, bytes)});
  outside.last_span = static_cast<int>(spans_.size()) - 1;
  return outside.last_span;
}

Draw Recorder::next_draw(Device device) {
  std::vector<size_t>& bases = recording_.random_bases;
  auto base = std::ranges::find(bases, device, [&](size_t i) { return recording_.made[i].storage->device(); });
  if (base == bases.end()) base = bases.insert(base, storage_of(empty({2}, {DType::i64, device})).trace_index);
  return {{.seed = 0, .draw = recording_.draws++},
          make_tensor({{2}, {1}, 0, DType::i64, device}, recording_.made[*base].storage)};
}

Tensor Recorder::read_grad(const Tensor& leaf) {
  Tensor gradient = Tracer::read_grad(leaf);
  expect_to_move(gradient);
  return gradient;
}

void Recorder::write_grad(const Tensor& leaf, const Tensor& gradient) {
  const std::shared_ptr<TensorImpl>& old = impl_of(leaf).grad;
  if (old == nullptr || !is_made_here(*old->storage)) old_gradients_.push_back({TensorAccess::handle(leaf), old});
  Tracer::write_grad(leaf, gradient);
}

void Recorder::note_new_history(const Tensor& tensor) {
  if (is_made_here(storage_of(tensor))) return;
  on_failure([written = std::weak_ptr(TensorAccess::handle(tensor)), old = Edge::to(tensor)] {
    const std::shared_ptr<TensorImpl> impl = written.lock();
    if (impl == nullptr) return;
    impl->entry = old.entry;
    impl->output_index = old.output;
    impl->requires_grad = old.entry != nullptr;
    ++impl->recorded_writes;  // for its views to follow
  });
}

void Recorder::drop_old_gradients() {
  for (OldGradient& old : old_gradients_) old.gradient.reset();
}

void Recorder::undo() {
  for (; !old_gradients_.empty(); old_gradients_.pop_back()) {
    if (const auto leaf = old_gradients_.back().leaf.lock()) leaf->grad = std::move(old_gradients_.back().gradient);
  }
  for (; !undos_.empty(); undos_.pop_back()) undos_.back()();
}

}  // namespace kiln::detail
