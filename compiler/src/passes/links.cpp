#include "links.h"

#include <algorithm>

namespace kiln::detail {

Link link_at(const Rewriter& rewriter, int step, std::string_view op) {
  const Call* const call = rewriter.call(step);
  return call != nullptr && call->op().name() == op ? Link{step, call} : Link();
}

Link plain_link_at(const Rewriter& rewriter, int step, std::string_view op) {
  const Link link = link_at(rewriter, step, op);
  const auto is_plain = [&](const Tensor& input) {
    return input.defined() && input.is_contiguous() && input.shape() == link->output().shape() &&
           input.device() == link->output().device();
  };
  return link && is_whole(link->output()) && std::ranges::all_of(link->inputs(), is_plain) ? link : Link();
}

Link maker_of(const Rewriter& rewriter, int step, const Tensor& tensor, std::string_view op) {
  const std::optional<Producer> producer = rewriter.producer(step, tensor);
  return producer ? link_at(rewriter, producer->step, op) : Link();
}

Link source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op, size_t output) {
  const Link source = reader ? maker_of(rewriter, reader.step, reader->input(input), op) : Link();
  return source && is_same_view(source->output(output), reader->input(input)) ? source : Link();
}

Link private_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op) {
  const Link source = source_of(rewriter, reader, input, op);
  return source && rewriter.only_reader(source.step, source->output()) == reader.step ? source : Link();
}

Link private_whole_source_of(const Rewriter& rewriter, const Link& reader, size_t input, std::string_view op) {
  const Link source = reader ? maker_of(rewriter, reader.step, reader->input(input), op) : Link();
  if (!source || !is_same_whole(source->output(), reader->input(input))) return {};
  return rewriter.only_reader(source.step, source->output()) == reader.step ? source : Link();
}

}  // namespace kiln::detail
