#include "tests/support/workloads.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace kvdepot::test {
namespace {

void Append(replay::Trace& trace, replay::Prompt prompt) {
  trace.push_back({static_cast<double>(trace.size()), std::move(prompt)});
}

}  // namespace

replay::Trace Workloads::Chat(const Talk& talk) {
  const replay::Prompt system = Extend({}, talk.system_blocks);
  std::multimap<double, replay::Prompt> by_time;
  for (size_t start = 0; start < talk.conversations; ++start) {
    replay::Prompt prompt = Extend(system, std::lround(Around(10)));
    double time = start;
    for (size_t turn = 0; turn < talk.turns && time < talk.conversations; ++turn) {
      by_time.emplace(time, prompt);
      if (Uniform() >= talk.goes_on) break;
      time += Around(talk.pause);
      prompt = Extend(prompt, std::lround(Around(3)));
    }
  }
  Trace trace;
  for (const auto& [time, prompt] : by_time) Append(trace, prompt);
  return trace;
}

replay::Trace Workloads::Documents(const Library& library) {
  std::vector<replay::Prompt> documents;
  std::vector<double> cumulative;
  double total = 0;
  for (size_t rank = 1; rank <= library.documents; ++rank) {
    documents.push_back(Extend({}, std::lround(Around(12))));
    cumulative.push_back(total += std::pow(rank, -library.skew));
  }
  Trace trace;
  while (trace.size() < library.requests) {
    const auto drawn = std::ranges::lower_bound(cumulative, Uniform() * total) - cumulative.begin();
    Append(trace, Extend(documents[drawn], std::lround(Around(library.tail_blocks))));
  }
  return trace;
}

replay::Trace Workloads::Scan(size_t requests, size_t blocks) {
  Trace trace;
  while (trace.size() < requests) Append(trace, Extend({}, blocks));
  return trace;
}

replay::Trace Workloads::Join(std::initializer_list<Trace> traces) {
  Trace joined;
  for (const Trace& trace : traces) {
    for (const replay::Request& request : trace) Append(joined, request.prompt);
  }
  return joined;
}

double Workloads::Uniform() { return std::ldexp(random_() >> 11, -53); }

double Workloads::Around(double median) { return median * std::exp2(4 * Uniform() - 2); }

replay::Prompt Workloads::Extend(replay::Prompt prompt, size_t blocks) {
  for (size_t block = 0; block < blocks; ++block) prompt.push_back(next_id_++);
  return prompt;
}

}  // namespace kvdepot::test
