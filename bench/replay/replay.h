#pragma once

#include "bench/replay/trace.h"
#include "server/cache/policy/policy.h"

namespace kvdepot::bench {

std::vector<Key> KeysOf(const Prompt& prompt);

// Looks up each prompt at its time, and stores what missed in steps, as chunked prefill does. The
// cache is the daemon's own, and starts empty. Returns the share of all blocks that were in their
// prompt's leading cached run.
double HitRate(const Trace& trace, uint64_t capacity_blocks, cache::Policy::Name policy);

}  // namespace kvdepot::bench
