// hiredis connects, and parses replies. The bytes move here, because its own sending copies a value
// three times and can raise SIGPIPE, and its own receiving takes 16 KiB at a time.

#include "server/tiers/cluster/connection.h"

#include <absl/cleanup/cleanup.h>
#include <hiredis/hiredis.h>
#include <sys/socket.h>

#include <algorithm>
#include <iterator>
#include <span>

#include "common/status.h"

namespace kvdepot::tiers::cluster {
namespace {

constexpr size_t kReceiveBytes = 128 * kKiB;
constexpr size_t kEncryptBytes = 128 * kKiB;
constexpr size_t kLongestReply = 4 * kMiB;

absl::Status Broken(const std::string& cause) {
  return absl::UnavailableError(cause +
                                "; check the address, cluster.tls, and that the server is running");
}

// For the result of send or recv.
absl::StatusOr<bool> Moved(ssize_t bytes) {
  if (bytes > 0) return true;
  if (bytes == 0) return Broken("it closed the connection");
  if (errno == EAGAIN || errno == EINTR) return false;
  return Broken(std::generic_category().message(errno));
}

// Where the reader's replies go.
struct Delivery {
  void Deliver(const Reply& reply) {
    if (status.ok()) status = on_reply(reply);
  }

  absl::FunctionRef<absl::Status(const Reply&)> on_reply;
  absl::Status status;
};

// That of this thread's call to the reader. hiredis's own pointer would be the one from when the
// reply began, which may be many calls ago.
thread_local Delivery* current_delivery = nullptr;

Reply ListOf(const redisReply& array) {
  Reply list{Reply::kList};
  const auto add = [&](const redisReply* item) {
    if (item->str != nullptr) list.items.emplace_back(item->str, item->len);
  };
  for (const redisReply* const item : std::span(array.element, array.elements)) {
    add(item);
    std::ranges::for_each(std::span(item->element, item->elements), add);
  }
  return list;
}

// For all but strings, which have been delivered already.
Reply ViewOf(const redisReply& reply) {
  if (reply.type == REDIS_REPLY_NIL) return {Reply::kNil};
  if (reply.type == REDIS_REPLY_INTEGER) return {Reply::kNumber, {}, reply.integer};
  if (reply.type == REDIS_REPLY_STATUS) return {Reply::kText, {reply.str, reply.len}};
  if (reply.type == REDIS_REPLY_ERROR) return {Reply::kError, {reply.str, reply.len}};
  if (reply.type == REDIS_REPLY_ARRAY) return ListOf(reply);
  return {Reply::kError, "a reply of an unexpected kind"};
}

// Makes the reader deliver a string from its own buffer, and leave the reply's copy of it empty.
void DeliverStringsInPlace(redisReader& reader) {
  static const redisReplyObjectFunctions usual = *reader.fn;
  static redisReplyObjectFunctions in_place = [] {
    redisReplyObjectFunctions functions = usual;
    functions.createString = [](const redisReadTask* task, char* text, size_t length) {
      if (task->type == REDIS_REPLY_STRING && task->parent == nullptr) {
        current_delivery->Deliver({Reply::kText, {text, length}});
        length = 0;
      }
      return usual.createString(task, text, length);
    };
    return functions;
  }();
  reader.fn = &in_place;
}

}  // namespace

absl::StatusOr<Connection> Connection::Open(const Address& address, std::optional<TlsStream> tls) {
  Connection connection(redisConnectNonBlock(address.host.c_str(), address.port));
  redisContext* const context = connection.context_.get();
  if (context == nullptr) throw std::bad_alloc();
  if (context->err != 0) return Broken(context->errstr);
  context->reader->maxbuf = 0;  // Keeps its buffer between replies.
  DeliverStringsInPlace(*context->reader);
  connection.tls_ = std::move(tls);
  return connection;
}

Connection::Connection(redisContext* context) : context_(context, redisFree) {}

int Connection::fd() const { return context_->fd; }

void Connection::Append(const Command& command) {
  output_.erase(0, std::exchange(sent_bytes_, 0));
  const auto output = std::back_inserter(output_);
  const bool has_value = command.value_bytes > 0;
  fmt::format_to(output, "*{}\r\n", command.words.size() + (has_value ? 1 : 0));
  for (const std::string& word : command.words) {
    fmt::format_to(output, "${}\r\n{}\r\n", word.size(), word);
  }
  if (!has_value) return;
  fmt::format_to(output, "${}\r\n", command.value_bytes);
  output_.append(command.value_bytes, '\0');
  command.fill(std::as_writable_bytes(std::span(output_)).last(command.value_bytes));
  output_ += "\r\n";
}

bool Connection::has_output() const {
  return !encrypted_output_.empty() || (unsent_bytes() > 0 && (!tls_ || tls_->is_established()));
}

absl::StatusOr<bool> Connection::Send() {
  std::string_view wire = std::string_view(output_).substr(sent_bytes_);
  if (tls_) {
    if (encrypted_output_.empty()) {
      KVD_ASSIGN_OR_RETURN(const size_t taken,
                           tls_->Encrypt(wire.substr(0, kEncryptBytes), encrypted_output_));
      sent_bytes_ += taken;
    }
    wire = encrypted_output_;
  }
  if (wire.empty()) return false;
  const ssize_t bytes = send(fd(), wire.data(), wire.size(), MSG_NOSIGNAL);
  if (bytes > 0 && tls_) encrypted_output_.erase(0, bytes);
  if (bytes > 0 && !tls_) sent_bytes_ += bytes;
  return Moved(bytes);
}

absl::StatusOr<bool> Connection::Receive(absl::FunctionRef<absl::Status(const Reply&)> on_reply) {
  thread_local std::vector<char> buffer(kReceiveBytes);
  const ssize_t bytes = recv(fd(), buffer.data(), buffer.size(), 0);
  if (bytes <= 0) return Moved(bytes);

  redisReader* const reader = context_->reader;
  Delivery delivery{on_reply};
  current_delivery = &delivery;
  const absl::Cleanup reset = [] { current_delivery = nullptr; };
  const auto feed = [&](std::string_view text) {
    redisReaderFeed(reader, text.data(), text.size());
  };
  const std::string_view received(buffer.data(), bytes);
  if (tls_) {
    KVD_RETURN_IF_ERROR(tls_->Decrypt(received, feed));
  } else {
    feed(received);
  }
  for (void* raw = nullptr; redisReaderGetReply(reader, &raw) == REDIS_OK;) {
    if (raw == nullptr && reader->len - reader->pos > kLongestReply) break;
    if (raw == nullptr) return true;
    const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(raw),
                                                             freeReplyObject);
    if (reply->type != REDIS_REPLY_STRING) delivery.Deliver(ViewOf(*reply));
    KVD_RETURN_IF_ERROR(delivery.status);
  }
  return absl::UnavailableError(
      "its reply makes no sense; check that it is Valkey or Redis, that cluster.tls fits its port, "
      "and that "
      "nothing else uses the key prefix");
}

}  // namespace kvdepot::tiers::cluster
