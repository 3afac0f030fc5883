// Pictures for a cell. They are <img> elements, since Jupyter strips inline SVG from a notebook
// that is not trusted. An image cannot take the page's colours, so it has a white ground.
#pragma once

#include <string>

namespace xspawn::diagnose::svg {

// `anchor` is "start", "middle" or "end".
std::string text(double x, double y, const char* anchor, const std::string& words);
std::string box(double x, double y, double width, double height, const char* colour);
std::string image(double width, double height, const std::string& body, const std::string& title);

} // namespace xspawn::diagnose::svg
