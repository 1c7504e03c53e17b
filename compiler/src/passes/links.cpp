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

}  // namespace kiln::detail
