#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kvdepot/key.h"

struct evp_md_ctx_st;

namespace kvdepot {

// SHA-256 over a list of fields. A number is 8 little-endian bytes, and bytes have their length in
// front as a number, so no two lists of one form run together into the same input.
class Hasher {
 public:
  Hasher();

  Hasher& Add(uint64_t number);
  Hasher& Add(std::span<const std::byte> bytes);
  Hasher& Add(std::string_view text) { return Add(std::as_bytes(std::span(text))); }
  Hasher& Add(const Key& key) { return Add(std::as_bytes(std::span(key))); }

  // Returns the first 128 bits of the digest, and starts over.
  Key Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// 128 bits from a cryptographic random source.
Key RandomKey();

// The bytes of a key, or of several joined, as the protocol carries them.
inline std::string_view BytesOf(std::span<const Key> keys) {
  return {reinterpret_cast<const char*>(keys.data()), keys.size_bytes()};
}
inline std::string_view BytesOf(const Key& key) { return BytesOf(std::span(&key, 1)); }

// A key as 32 hexadecimal digits, and back.
std::string HexOf(const Key& key);
std::optional<Key> KeyFromHex(const std::string& hex);

}  // namespace kvdepot
