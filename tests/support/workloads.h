#pragma once

#include <random>

#include "server/replay/replay.h"

namespace kvdepot::test {

using enum cache::Policy::Name;

// Makes up traces of a request a second, the same for a seed everywhere. No two of one generator
// share a block.
class Workloads {
 public:
  using Trace = replay::Trace;

  struct Talk {
    size_t conversations = 0;
    double pause = 0;          // The median between turns, in conversations begun meanwhile.
    double goes_on = 0;        // The chance of another turn,
    size_t turns = SIZE_MAX;   // up to so many.
    size_t system_blocks = 1;  // Shared by all.
  };
  struct Library {
    size_t requests = 0;
    size_t documents = 0;
    double skew = 0;         // Zipf's exponent.
    size_t tail_blocks = 0;  // The median of a one-off question after the document.
  };

  explicit Workloads(uint64_t seed) : random_(seed) {}

  Trace Chat(const Talk& talk);
  Trace Documents(const Library& library);
  // One-off prompts.
  Trace Scan(size_t requests, size_t blocks);

  static Trace Join(std::initializer_list<Trace> traces);

 private:
  double Uniform();
  // Spread over a factor of 16, evenly on a logarithmic scale.
  double Around(double median);
  replay::Prompt Extend(replay::Prompt prompt, size_t blocks);

  std::mt19937_64 random_;
  uint64_t next_id_ = 1;
};

}  // namespace kvdepot::test
