#pragma once

#include <grpcpp/server_builder.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "common/sockets.h"
#include "kvdepot/v1/tier_helper.grpc.pb.h"
#include "server/tiers/helper/store.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {

// A helper whose store is in this process, so that a test can count its requests and spoil them.
class FaultyHelper final : public v1::TierHelper::Service {
 public:
  explicit FaultyHelper(bool wants_packs) : wants_packs_(wants_packs) {
    const sockaddr_un address = Must(UnixAddress(DescriptorSocketPath(socket())));
    EXPECT_EQ(bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
              0);
    listen(listener_.get(), 8);
    acceptor_ = std::jthread([this] { Accept(); });
    server_ = grpc::ServerBuilder()
                  .AddListeningPort(GrpcTarget(socket()), grpc::InsecureServerCredentials())
                  .RegisterService(this)
                  .BuildAndStart();
  }
  ~FaultyHelper() override { shutdown(listener_.get(), SHUT_RDWR); }

  std::string socket() const { return folder_.path() / "helper.sock"; }
  std::unique_ptr<Tier> Open() const {
    return Must(tiers::OpenCluster({.timeout = std::chrono::seconds(30), .helper = socket()}));
  }

  void Hold(const std::string& key, const std::string& value) {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  grpc::Status Describe(grpc::ServerContext* /*context*/,
                        const v1::DescribeStoreRequest* /*request*/,
                        v1::DescribeStoreResponse* response) override {
    response->set_name("a \x1b[2Jstore");
    response->set_wants_packs(wants_packs_);
    return grpc::Status::OK;
  }
  grpc::Status Exists(grpc::ServerContext* /*context*/, const v1::ExistsRequest* request,
                      v1::ExistsResponse* response) override {
    const std::scoped_lock lock(mutex_);
    for (const std::string& key : request->keys())
      response->add_exists(values_.contains(key) != Spoils());
    return grpc::Status::OK;
  }
  grpc::Status Get(grpc::ServerContext* /*context*/, const v1::GetValuesRequest* request,
                   v1::GetValuesResponse* response) override {
    const std::scoped_lock lock(mutex_);
    for (const v1::ValueRange& range : request->ranges()) {
      ++requests;
      const auto found = Spoils() ? values_.upper_bound(range.key()) : values_.find(range.key());
      if (found == values_.end() || range.offset() >= found->second.size()) {
        response->add_bytes(-1);
        continue;
      }
      char* const target = buffers_.at(request->buffer()).get() + range.buffer_offset();
      const size_t bytes = found->second.copy(target, range.bytes(), range.offset());
      if (Spoils()) target[random_() % bytes] ^= 1;
      response->add_bytes(static_cast<int64_t>(Spoils() ? random_() >> (random_() % 64) : bytes));
    }
    if (Spoils() && random_() % 8 == 0) response->add_bytes(1);
    return grpc::Status::OK;
  }
  grpc::Status Put(grpc::ServerContext* /*context*/, const v1::PutValuesRequest* request,
                   v1::PutValuesResponse* response) override {
    const std::scoped_lock lock(mutex_);
    for (const v1::ValueRange& range : request->ranges()) {
      ++requests;
      const bool writes = request->replace() || !values_.contains(range.key());
      if (writes && !loses_writes && !Spoils()) {
        values_[range.key()].assign(buffers_.at(request->buffer()).get() + range.buffer_offset(),
                                    range.bytes());
      }
      response->add_results(writes ? v1::PutValuesResponse::RESULT_WRITTEN
                                   : v1::PutValuesResponse::RESULT_PRESENT);
    }
    return grpc::Status::OK;
  }
  grpc::Status Delete(grpc::ServerContext* /*context*/, const v1::DeleteValuesRequest* request,
                      v1::DeleteValuesResponse* /*response*/) override {
    const std::scoped_lock lock(mutex_);
    for (const std::string& key : request->keys()) values_.erase(key);
    return grpc::Status::OK;
  }

  std::atomic<size_t> requests = 0;  // Values read or written.
  std::atomic<bool> spoils = false;
  std::atomic<bool> loses_writes = false;

 private:
  bool Spoils() { return spoils && random_() % 8 == 0; }

  void Accept() {
    std::vector<UniqueFd> connections;
    while (connections.emplace_back(accept(listener_.get(), nullptr, nullptr)).valid()) {
      const Packet packet = Must(ReceivePacket(connections.back().get()));
      const int file = packet.descriptors.at(0).get();
      EXPECT_NE(ftruncate(file, 0), 0);
      const size_t size = tiers::helper::BufferBytes();
      void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
      const std::scoped_lock lock(mutex_);
      buffers_[packet.bytes].reset(static_cast<char*>(start),
                                   [size](char* all) { munmap(all, size); });
      Must(SendPacket(connections.back().get(), "1", {}));
    }
  }

  const bool wants_packs_;
  const ScratchFolder folder_;
  const UniqueFd listener_{::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
  std::mutex mutex_;
  std::mt19937_64 random_{7};
  std::map<std::string, std::string> values_;
  std::map<std::string, std::shared_ptr<char>> buffers_;
  std::jthread acceptor_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace kvdepot::test::stores
