#include "kiln/plot.h"

#include <algorithm>
#include <cmath>
#include <locale>
#include <sstream>

#include "kiln/detail/save_text.h"
#include "printable.h"

namespace kiln {
namespace {

using Point = LinePlot::Point;

// The picture's size, and the edges of the frame in it
constexpr double width = 720, height = 440;
constexpr double left = 70, right = width - 30, top = 50, bottom = height - 60;

/// Maps values to pixels. Its ticks are the multiples of `spacing` from the `first` to the `last`.
struct Axis {
  double spacing;
  int first, last;
  double from_pixel, to_pixel;

  double pixel(double value) const {
    return from_pixel + (to_pixel - from_pixel) * (value / spacing - first) / (last - first);
  }
};

/// About five ticks, spaced by 1, 2 or 5 times a power of ten.
Axis axis_for(const std::vector<Point>& points, double Point::*part, double from_pixel, double to_pixel) {
  double low = 0, high = 0;
  for (const Point& point : points) {
    low = std::min(low, point.*part);
    high = std::max(high, point.*part);
  }
  if (high - low < 1e-300) high = 1;
  const double rough = high / 6 - low / 6, power = std::pow(10, std::floor(std::log10(rough)));
  double spacing = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (factor * power >= rough) spacing = factor * power;
  }
  return {spacing, static_cast<int>(std::floor(low / spacing)), static_cast<int>(std::ceil(high / spacing)), from_pixel,
          to_pixel};
}

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : detail::printable(text)) {
    switch (c) {
      case '&': result += "&amp;"; break;
      case '<': result += "&lt;"; break;
      case '>': result += "&gt;"; break;
      default: result += c;
    }
  }
  return result;
}

template <class Text>
void draw_text(std::ostream& svg, double x, double y, const Text& text, const char* style = "text-anchor='middle'") {
  svg << "<text x='" << x << "' y='" << y << "' " << style << '>' << text << "</text>\n";
}

void draw_line(std::ostream& svg, Point from, Point to, const char* colour) {
  svg << "<path d='M" << from.x << ' ' << from.y << 'L' << to.x << ' ' << to.y << "' stroke='" << colour << "'/>\n";
}

void draw_axes(std::ostream& svg, const Axis& x, const Axis& y) {
  for (int tick = y.first; tick <= y.last; ++tick) {
    const double value = tick * y.spacing, at = y.pixel(value);
    draw_line(svg, {left, at}, {right, at}, "#e0e0e0");
    draw_line(svg, {left - 5, at}, {left, at}, "black");
    draw_text(svg, left - 9, at + 4, value, "text-anchor='end'");
  }
  for (int tick = x.first; tick <= x.last; ++tick) {
    const double value = tick * x.spacing, at = x.pixel(value);
    draw_line(svg, {at, bottom}, {at, bottom + 5}, "black");
    draw_text(svg, at, bottom + 20, value);
  }
  draw_line(svg, {left, top}, {left, bottom}, "black");
  draw_line(svg, {left, bottom}, {right, bottom}, "black");
}

}  // namespace

std::string to_svg(const LinePlot& plot) {
  std::vector<Point> points = plot.points;
  std::erase_if(points, [](const Point& point) { return !std::isfinite(point.x) || !std::isfinite(point.y); });
  const Axis x = axis_for(points, &Point::x, left, right), y = axis_for(points, &Point::y, bottom, top);

  std::ostringstream svg;
  svg.imbue(std::locale::classic());
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << width << "' height='" << height << "' viewBox='0 0 "
      << width << ' ' << height << "' font-family='sans-serif' font-size='13'>\n"
      << "<rect width='" << width << "' height='" << height << "' fill='white'/>\n";
  draw_axes(svg, x, y);
  draw_text(svg, (left + right) / 2, 30, escaped(plot.title), "text-anchor='middle' font-size='16'");
  draw_text(svg, (left + right) / 2, height - 16, escaped(plot.x_label));
  draw_text(svg, -(top + bottom) / 2, 22, escaped(plot.y_label), "text-anchor='middle' transform='rotate(-90)'");
  svg << "<polyline fill='none' stroke='#c2410c' stroke-width='2' stroke-linejoin='round' points='";
  for (const Point& point : points) svg << x.pixel(point.x) << ',' << y.pixel(point.y) << ' ';
  svg << "'/>\n";
  if (!points.empty()) {  // marks the end, and shows a lone point
    svg << "<circle cx='" << x.pixel(points.back().x) << "' cy='" << y.pixel(points.back().y)
        << "' r='3' fill='#c2410c'/>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

void save_svg(const std::string& path, const LinePlot& plot) {
  detail::save_text("save_svg", path, ".svg", to_svg(plot));
}

}  // namespace kiln
