#include "kvdepot/keys.h"

#include "common/hash.h"

namespace kvdepot {

std::vector<Key> KeysFromTokens(std::span<const int32_t> tokens, uint32_t chunk_tokens,
                                const KeyScope& scope) {
  std::vector<Key> keys(chunk_tokens == 0 ? 0 : tokens.size() / chunk_tokens);
  Hasher hasher;
  Key key = hasher.Add("kvdepot tokens 1").Add(scope.adapter).Add(scope.salt).Finish();
  for (size_t chunk = 0; chunk < keys.size(); ++chunk) {
    hasher.Add(key).Add(std::as_bytes(tokens.subspan(chunk * chunk_tokens, chunk_tokens)));
    for (const Media& media : scope.media) {
      if (media.first_token / chunk_tokens == chunk)
        hasher.Add(media.first_token).Add(media.digest);
    }
    keys[chunk] = key = hasher.Finish();
  }
  return keys;
}

std::vector<Key> KeysFromHashes(std::span<const std::string> hashes, const std::string& adapter,
                                const std::string& salt) {
  std::vector<Key> keys;
  keys.reserve(hashes.size());
  Hasher hasher;
  Key key = hasher.Add("kvdepot hashes 1").Add(adapter).Add(salt).Finish();
  for (const std::string& hash : hashes) keys.push_back(key = hasher.Add(key).Add(hash).Finish());
  return keys;
}

}  // namespace kvdepot
