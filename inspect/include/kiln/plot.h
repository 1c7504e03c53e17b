#pragma once

#include <string>
#include <vector>

namespace kiln {

/// A line through points, such as a loss curve, with the words around it.
struct LinePlot {
  /// A place in the plot.
  struct Point {
    double x, y;
  };

  std::string title = {};
  std::string x_label = {};
  std::string y_label = {};
  std::vector<Point> points = {};  ///< Those that are not finite are left out.
};

/// The plot as an SVG picture. Both axes take in 0, and end on round numbers.
std::string to_svg(const LinePlot& plot);
/// Writes that picture. Whatever happens meanwhile, `path` holds either its old content or all of the new.
void save_svg(const std::string& path, const LinePlot& plot);

}  // namespace kiln
