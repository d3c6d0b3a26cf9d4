// The encryption of records. docs/formats.md promises its bytes to users.

#pragma once

#include <array>
#include <memory>
#include <span>
#include <string_view>

#include "kvdepot/key.h"

struct evp_cipher_ctx_st;

namespace kvdepot::tiers {

// The keys that follow from the operator's secret. Thread-safe.
class Cipher {
 public:
  using Secret = std::array<unsigned char, 32>;

  explicit Cipher(std::string_view secret);

  // What a tier sees in place of a value from which it could confirm a guessed prompt.
  Key Disguise(const Key& value) const;
  Secret KeyOfMessage(const Key& seed) const;

 private:
  Secret disguise_key_;
  Secret message_key_;
};

// One message under AES-256-GCM, a piece at a time. It is stored as a random seed, the ciphertext
// and the tag. Each seed gives another key, so a fleet may write any number of messages.
class Message {
 public:
  enum class Direction { kDecrypt, kEncrypt };

  static constexpr size_t kOverhead = 2 * sizeof(Key);

  // The tag also covers `context`, which is not encrypted.
  Message(Direction direction, const Cipher& cipher, const Key& seed,
          std::span<const std::byte> context);

  // Encrypts or decrypts the next bytes, perhaps in place. Nobody else may change either range.
  void Convert(std::span<const std::byte> source, std::byte* target);

  // One of these ends it.
  Key Tag();
  bool HasTag(Key tag);

 private:
  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> state_;
};

}  // namespace kvdepot::tiers
