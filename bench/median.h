#pragma once

#include <algorithm>
#include <vector>

namespace kvdepot::bench {

// Both require at least one value.
inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

// The least value that `percent` of them do not exceed.
inline double Percentile(std::vector<double> values, size_t percent) {
  std::ranges::sort(values);
  return values[(values.size() * percent + 99) / 100 - 1];
}

}  // namespace kvdepot::bench
