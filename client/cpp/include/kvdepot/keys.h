// Turns a prompt into keys. docs/protocol.md gives the exact hash, for clients in other languages.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot {

// An image, a sound or an embedding that stands behind placeholder tokens.
struct Media {
  uint64_t first_token = 0;
  std::string digest;  // A cryptographic hash of its content, and of how it was processed.
};

// What, besides its tokens and the namespace, decides a request's KV or who may share it.
struct KeyScope {
  std::string adapter;  // Identifies the adapter's weights, not just its name.
  std::string salt;     // Requests share only if their salts are equal.
  std::vector<Media> media;
};

// One key for each whole chunk. None if `chunk_tokens` is 0.
std::vector<Key> KeysFromTokens(std::span<const int32_t> tokens, uint32_t chunk_tokens,
                                const KeyScope& scope = {});

// The same from the engine's own hashes, of any length, one for each chunk. They must be
// cryptographic, and equal in every process. Media must already be part of them.
std::vector<Key> KeysFromHashes(std::span<const std::string> hashes,
                                const std::string& adapter = "", const std::string& salt = "");

}  // namespace kvdepot
