#include "common/hash.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>

namespace kvdepot {
namespace {

static_assert(std::endian::native == std::endian::little);

// These calls fail only when OpenSSL itself is broken, and a wrong key would mean wrong bytes.
void Require(int result) {
  if (result == 1) return;
  (void)std::fputs("kvdepot: OpenSSL cannot hash or draw random bytes; check its set-up\n", stderr);
  std::abort();
}

}  // namespace

Hasher::Hasher() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  Require(context_ ? EVP_DigestInit_ex2(context_.get(), EVP_sha256(), nullptr) : 0);
}

Hasher& Hasher::Add(uint64_t number) {
  Require(EVP_DigestUpdate(context_.get(), &number, sizeof number));
  return *this;
}

Hasher& Hasher::Add(std::span<const std::byte> bytes) {
  Add(bytes.size());
  Require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  return *this;
}

Key Hasher::Finish() {
  std::array<uint8_t, EVP_MAX_MD_SIZE> digest{};
  Require(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
  Require(EVP_DigestInit_ex2(context_.get(), nullptr, nullptr));
  Key key{};
  std::copy_n(digest.begin(), key.size(), key.begin());
  return key;
}

Key RandomKey() {
  Key key{};
  Require(RAND_bytes(key.data(), sizeof key));
  return key;
}

std::string HexOf(const Key& key) { return absl::BytesToHexString(std::string(BytesOf(key))); }

std::optional<Key> KeyFromHex(const std::string& hex) {
  Key key{};
  if (hex.size() != 2 * key.size() || !std::ranges::all_of(hex, absl::ascii_isxdigit)) {
    return std::nullopt;
  }
  std::ranges::copy(absl::HexStringToBytes(hex), key.begin());
  return key;
}

}  // namespace kvdepot
