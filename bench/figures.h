#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace kvdepot::bench {

// Prints one JSON object, or else a line for each of its members.
inline void PrintFigures(const nlohmann::ordered_json& figures, bool as_json) {
  if (as_json) return fmt::print("{}\n", figures.dump(2));
  for (const auto& figure : figures.items()) {
    const nlohmann::ordered_json& value = figure.value();
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (value.is_number_float()) text = fmt::format("{:.3f}", value.get<double>());
    fmt::print("{:<28}{}\n", figure.key(), text);
  }
}

}  // namespace kvdepot::bench
