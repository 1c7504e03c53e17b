#include "links.h"

#include <algorithm>

#include "kiln/detail/op_attrs.h"

namespace kiln::detail {
namespace {

/// The call of `op` that made all of the storage of an input.
Link maker_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op) {
  const std::optional<Producer> producer = reader ? rewriter.producer(reader.step, reader->input(input)) : std::nullopt;
  return producer ? link_at(rewriter, producer->step, op) : Link();
}

bool is_private(const Rewriter& rewriter, const Link& source, const Link& reader) {
  return rewriter.only_reader(source.step, source->output()) == reader.step;
}

}  // namespace

Link link_at(const Rewriter& rewriter, int step, std::string_view op) {
  const Call* const call = rewriter.call(step, op);
  return call != nullptr ? Link{step, call} : Link();
}

Link plain_link_at(const Rewriter& rewriter, int step, std::string_view op) {
  const Link link = link_at(rewriter, step, op);
  const auto is_plain = [&](const Tensor& input) {
    return input.defined() && input.is_contiguous() && input.shape() == link->output().shape() &&
           input.device() == link->output().device();
  };
  return link && is_whole(link->output()) && std::ranges::all_of(link->inputs(), is_plain) ? link : Link();
}

Link source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op, size_t output) {
  const Link source = maker_of(rewriter, reader, input, op);
  return source && is_same_view(source->output(output), reader->input(input)) ? source : Link();
}

Link private_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op) {
  const Link source = source_of(rewriter, reader, input, op);
  return source && is_private(rewriter, source, reader) ? source : Link();
}

Link private_whole_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op) {
  const Link source = maker_of(rewriter, reader, input, op);
  return source && is_same_whole(source->output(), reader->input(input)) && is_private(rewriter, source, reader)
             ? source
             : Link();
}

bool sums_over(const Link& sum, int rank, std::initializer_list<int> dims) {
  uint32_t set = 0;
  for (const int dim : dims) set |= 1U << dim;
  return sum && sum->input(0).rank() == rank && sum->attrs<ReduceAttrs>().reduced == set;
}

// An f16 result stays, since its overflow is what tells a loss scaler to skip the step.
std::optional<SumDownColumns> find_column_sum(const Rewriter& rewriter, int step, const Tensor& tensor) {
  for (const int reader : rewriter.readers(step, tensor)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (!sums_over(sum, 2, {0}) || !is_same_whole(sum->input(0), tensor)) continue;
    const Tensor &matrix = sum->input(0), &result = sum->output();
    if (!is_floating(result.dtype()) || !is_whole(result) || !rewriter.is_unchanged(tensor, step, reader)) continue;
    const int next = rewriter.only_reader(reader, result).value_or(-1);
    const Link cast = result.dtype() == DType::bf16 ? plain_link_at(rewriter, next, "copy") : Link();
    if (cast && is_same_whole(cast->input(0), result) && cast->output().dtype() == DType::f32)
      return SumDownColumns{{reader, next}, matrix, cast->output()};
    return SumDownColumns{{reader}, matrix, result};
  }
  return {};
}

}  // namespace kiln::detail
