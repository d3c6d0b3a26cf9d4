#include "server/tiers/cipher.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <stdexcept>

#include "common/hash.h"

namespace kvdepot::tiers {
namespace {

void RequireOfOpenSsl(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot do AES-256-GCM or HMAC-SHA-256");
}

const unsigned char* AsChars(const void* bytes) { return static_cast<const unsigned char*>(bytes); }

Cipher::Secret Hmac(std::span<const std::byte> key, std::string_view text) {
  Cipher::Secret digest;
  RequireOfOpenSsl(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
                        AsChars(text.data()), text.size(), digest.data(), nullptr) != nullptr);
  return digest;
}

}  // namespace

Cipher::Cipher(std::string_view secret)
    : disguise_key_(Hmac(std::as_bytes(std::span(secret)), "kvdepot disguise")),
      message_key_(Hmac(std::as_bytes(std::span(secret)), "kvdepot message")) {}

Key Cipher::Disguise(const Key& value) const {
  thread_local Hasher hasher;
  return hasher.Add(std::as_bytes(std::span(disguise_key_))).Add(value).Finish();
}

Cipher::Secret Cipher::KeyOfMessage(const Key& seed) const {
  return Hmac(std::as_bytes(std::span(message_key_)), BytesOf(seed));
}

Message::Message(Direction direction, const Cipher& cipher, const Key& seed,
                 std::span<const std::byte> context)
    : state_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  constexpr std::array<unsigned char, 12> kNonce{};  // No key is used twice.
  RequireOfOpenSsl(state_ && EVP_CipherInit_ex2(state_.get(), EVP_aes_256_gcm(),
                                                cipher.KeyOfMessage(seed).data(), kNonce.data(),
                                                static_cast<int>(direction), nullptr) == 1);
  Convert(context, nullptr);
}

void Message::Convert(std::span<const std::byte> source, std::byte* target) {
  int bytes = 0;
  RequireOfOpenSsl(EVP_CipherUpdate(state_.get(), reinterpret_cast<unsigned char*>(target), &bytes,
                                    AsChars(source.data()), static_cast<int>(source.size())) == 1);
}

Key Message::Tag() {
  Key tag;
  int bytes = 0;
  RequireOfOpenSsl(
      EVP_CipherFinal_ex(state_.get(), tag.data(), &bytes) == 1 &&
      EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof tag, tag.data()) == 1);
  return tag;
}

bool Message::HasTag(Key tag) {
  int bytes = 0;
  return EVP_CIPHER_CTX_ctrl(state_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag.data()) == 1 &&
         EVP_CipherFinal_ex(state_.get(), tag.data(), &bytes) == 1;
}

}  // namespace kvdepot::tiers
