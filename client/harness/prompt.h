#pragma once

#include <vector>

#include "client/harness/noise.h"
#include "kvdepot/keys.h"

namespace kvdepot::harness {

// The keys of a made-up prompt. With one seed, a shorter prompt is a prefix of a longer one.
inline std::vector<Key> PromptKeys(uint64_t seed, size_t chunks, uint32_t chunk_tokens = 16) {
  std::vector<int32_t> tokens(chunks * chunk_tokens);
  for (size_t i = 0; i < tokens.size(); ++i) {
    tokens[i] = static_cast<int32_t>(Mix(Mix(seed) + i) % 128'000);
  }
  return KeysFromTokens(tokens, chunk_tokens);
}

}  // namespace kvdepot::harness
