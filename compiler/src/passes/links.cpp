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

Link plain_copy_behind(const Rewriter& rewriter, const Reading& reading) {
  const Link copy = maker_of(rewriter, reading.step, reading.tensor, "copy");
  if (!copy || !covers_storage(reading.tensor)) return {};
  const Tensor &from = copy->input(0), &to = copy->output();
  return from.dtype() == to.dtype() && from.shape() == to.shape() ? copy : Link();
}

std::optional<Tensor> same_elements(const Tensor& view, const Tensor& from, const Tensor& to) {
  const auto end_of = [](const Tensor& x, int dim) { return x.stride(dim) * x.size(dim); };
  // The dimension of `from` in which a step of this many elements moves.
  const auto dim_for = [&](int64_t stride) {
    int dim = 0;
    while (stride < from.stride(dim) || stride >= end_of(from, dim)) ++dim;
    return dim;
  };
  if (view.numel() == 0 || view.dtype() != from.dtype()) return {};
  Layout layout = impl_of(view);
  layout.offset = impl_of(to).offset;
  layout.dtype = to.dtype();
  for (int dim = 0; dim < view.rank(); ++dim) {
    if (view.size(dim) == 1) continue;
    int inner = dim_for(view.stride(dim));
    if (view.stride(dim) % from.stride(inner) != 0) return {};
    layout.strides[dim] = view.stride(dim) / from.stride(inner) * to.stride(inner);
    // If it runs on through further dimensions, they must also follow one another in `to`.
    while (end_of(view, dim) > end_of(from, inner)) {
      const int outer = dim_for(end_of(from, inner));
      if (to.stride(outer) != end_of(to, inner)) return {};
      inner = outer;
    }
  }
  return make_tensor(layout, impl_of(to).storage);
}

}  // namespace kiln::detail
