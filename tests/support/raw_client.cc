#include "tests/support/raw_client.h"

#include "client/cpp/channel.h"
#include "common/hash.h"
#include "proto/rpc.h"

namespace kvdepot::test {

using Stub = v1::Cache::Stub;

RawClient::RawClient(std::string socket, const ClientOptions& options)
    : socket_(std::move(socket)),
      registration_(Must(client::Registration::Create(options))),
      stub_(v1::Cache::NewStub(client::OpenChannel(socket_))) {}

RawClient::~RawClient() {
  v1::DetachRequest request;
  request.set_attachment(attachment_);
  Call(&Stub::Detach, request).IgnoreError();
  if (context_) context_->TryCancel();
}

absl::StatusOr<v1::AttachResponse> RawClient::Attach(
    const std::function<void(v1::AttachRequest&, client::DescriptorChannel&)>& edit) {
  client::DescriptorChannel channel = Must(client::DescriptorChannel::Connect(socket_));
  v1::AttachRequest request = Must(registration_.MakeRequest(channel));
  if (edit) edit(request, channel);
  Must(channel.Flush());

  stream_.reset();
  context_ = std::make_unique<grpc::ClientContext>();
  stream_ = stub_->Attach(context_.get(), request);
  v1::AttachResponse response;
  if (!stream_->Read(&response)) return rpc::FromGrpc(stream_->Finish());
  attachment_ = response.attachment();
  return response;
}

v1::Transfer RawClient::TransferOf(std::span<const Key> keys, const Ids& blocks) const {
  v1::Transfer transfer;
  transfer.set_attachment(attachment_);
  transfer.set_keys(std::string(BytesOf(keys)));
  transfer.add_addresses()->mutable_blocks()->mutable_values()->Add(blocks.begin(), blocks.end());
  return transfer;
}

void RawClient::HoldBack(v1::Transfer& transfer) {
  transfer.mutable_control()->set_entry(entries_used_++);
  transfer.mutable_control()->set_serial(7);
  transfer.mutable_control()->set_wait_for_ready(true);
  EntryOf(transfer).Open(7);
}

void RawClient::Signal(const v1::Transfer& transfer) {
  EntryOf(transfer).ready() = transfer.control().serial();
}

ControlEntry& RawClient::EntryOf(const v1::Transfer& transfer) {
  return registration_.control_block()->entry(transfer.control().entry());
}

absl::StatusOr<v1::LookupResponse> RawClient::Lookup(std::span<const Key> keys) {
  v1::LookupRequest request;
  request.set_attachment(attachment_);
  request.set_keys(std::string(BytesOf(keys)));
  return Call(&Stub::Lookup, request);
}

absl::Status RawClient::Release(uint64_t lease, bool this_rank_only) {
  v1::ReleaseRequest request;
  request.set_attachment(attachment_);
  request.set_lease(lease);
  request.set_this_rank_only(this_rank_only);
  return Call(&Stub::Release, request).status();
}

absl::StatusOr<v1::LoadResponse> RawClient::Load(const v1::Transfer& transfer, uint64_t lease) {
  v1::LoadRequest request;
  *request.mutable_transfer() = transfer;
  request.set_lease(lease);
  return Call(&Stub::Load, request);
}

absl::StatusOr<v1::StoreResponse> RawClient::Store(const v1::Transfer& transfer) {
  v1::StoreRequest request;
  *request.mutable_transfer() = transfer;
  return Call(&Stub::Store, request);
}

}  // namespace kvdepot::test
