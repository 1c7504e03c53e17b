// The log, the progress bar and the plot.
#include <array>
#include <sstream>
#include <string>

#include "bindings.h"

namespace kiln::python {
namespace {

/// Gives the bar's text to Python, whose standard output need not be the process's.
class ProgressText {
 public:
  ProgressText(const std::string& title, int64_t steps, bool as_bar, int64_t first)
      : bar_(title, steps, text_, as_bar, first) {}

  std::string show(int64_t done, std::optional<double> loss) {
    bar_.show(done, loss);
    return std::move(text_).str();  // which empties it
  }
  std::string interject() {
    bar_.interject();
    return std::move(text_).str();
  }

 private:
  std::ostringstream text_;
  ProgressBar bar_;
};

using PlotWords = std::array<std::string, 3>;
using PlotPoints = std::vector<std::pair<double, double>>;

LinePlot plot_of(const PlotWords& words, const PlotPoints& points) {
  LinePlot plot{words[0], words[1], words[2]};
  for (const auto& [x, y] : points) plot.points.push_back({x, y});
  return plot;
}

std::string plot_text(const PlotWords& words, const PlotPoints& points) { return to_svg(plot_of(words, points)); }

void save_plot(const std::string& path, const PlotWords& words, const PlotPoints& points) {
  save_svg(path, plot_of(words, points));
}

SummaryWriter open_log(const std::string& log_dir, std::optional<int64_t> purge_step, bool events) {
  const ReleaseGil released;
  return SummaryWriter(log_dir, {purge_step, events});
}

}  // namespace

void bind_watching(py::module_& module) {
  py::class_<SummaryWriter>(module, "SummaryWriter")
      .def(py::init(&open_log))
      .def("add_number", py::overload_cast<const std::string&, double, int64_t>(&SummaryWriter::add_scalar),
           WithoutGil())
      .def("add_tensor", py::overload_cast<const std::string&, const Tensor&, int64_t>(&SummaryWriter::add_scalar),
           WithoutGil())
      .def("add_image", &SummaryWriter::add_image, WithoutGil())
      .def("flush", &SummaryWriter::flush, WithoutGil())
      .def("close", &SummaryWriter::close, WithoutGil());
  py::class_<ProgressText>(module, "ProgressText")
      .def(py::init<const std::string&, int64_t, bool, int64_t>())
      .def("show", &ProgressText::show)
      .def("interject", &ProgressText::interject);
  module.def("can_write_events", SummaryWriter::can_write_events);
  module.def("to_svg", plot_text);
  module.def("save_svg", save_plot, WithoutGil());
}

}  // namespace kiln::python
