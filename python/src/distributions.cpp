#include "kiln/distributions.h"

#include "bindings.h"

namespace kiln::python {
namespace {

template <class Kind>
void bind_with_probs(py::module_& module, const char* name) {
  py::class_<Kind, distributions::Distribution>(module, name)
      .def(py::init([](const Tensor& probs, const Tensor& logits, bool validates) {
        const ReleaseGil released;
        return Kind({probs, logits, validates});
      }))
      .def("probs", &Kind::probs, WithoutGil())
      .def("logits", &Kind::logits, WithoutGil());
}

}  // namespace

void bind_distributions(py::module_& module) {
  using distributions::Distribution, distributions::Normal;
  py::class_<Distribution>(module, "Distribution")
      .def("batch_shape", &Distribution::batch_shape)
      .def("sample", &Distribution::sample, WithoutGil())
      .def("log_prob", &Distribution::log_prob, WithoutGil())
      .def("entropy", &Distribution::entropy, WithoutGil());
  py::class_<Normal, Distribution>(module, "Normal")
      .def(py::init([](const Operand& loc, const Operand& scale, bool validates) {
        const ReleaseGil released;
        return Normal(loc, scale, {validates});
      }))
      .def("loc", &Normal::loc)
      .def("scale", &Normal::scale)
      .def("rsample", &Normal::rsample, WithoutGil());
  bind_with_probs<distributions::Categorical>(module, "Categorical");
  bind_with_probs<distributions::Bernoulli>(module, "Bernoulli");
}

}  // namespace kiln::python
