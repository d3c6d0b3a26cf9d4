#include "server/service/early_starter.h"

#include <optional>

#include "common/thread_pool.h"

namespace kvdepot::service {

// Answers the call once both it and the transfer's result have come, in either order.
template <typename Call>
class EarlyStarter::Meeting {
 public:
  using Result = typename Call::Result;

  void SetCall(std::shared_ptr<Call> call) {
    const absl::MutexLock lock(&mutex_);
    if (result_) return call->Answer(*result_);
    call_ = std::move(call);
  }
  void SetResult(Result result) {
    const absl::MutexLock lock(&mutex_);
    if (call_) return std::exchange(call_, nullptr)->Answer(result);
    result_ = std::move(result);
  }

 private:
  absl::Mutex mutex_;
  std::shared_ptr<Call> call_ ABSL_GUARDED_BY(mutex_);
  std::optional<Result> result_ ABSL_GUARDED_BY(mutex_);
};

EarlyStarter::EarlyStarter(depot::Depot& depot, memory::Region region)
    : depot_(depot),
      region_(std::move(region)),
      mailbox_(*reinterpret_cast<Mailbox*>(region_.start.get())),
      thread_([this] { Run(); }) {}

EarlyStarter::~EarlyStarter() {
  stopping_ = true;
  do {  // A wake is lost if it comes just before the thread waits.
    mailbox_.Wake();
  } while (!stopped_.WaitForNotificationWithTimeout(absl::Milliseconds(1)));
  thread_.join();
}

void EarlyStarter::Run() {
  NameThread("mailbox");
  while (!stopping_) {
    {
      const absl::MutexLock lock(&mutex_);
      Collect();
    }
    mailbox_.AwaitContent();
  }
  stopped_.Notify();
}

void EarlyStarter::Collect() {
  const uint32_t content = mailbox_.content;
  if (content == Mailbox::kEmpty) return;
  const std::string request(mailbox_.request.data(),
                            std::min<size_t>(mailbox_.bytes, mailbox_.request.size()));
  mailbox_.content = Mailbox::kEmpty;
  if (content == Mailbox::kLoadRequest) Start<LoadCall>(request);
  if (content == Mailbox::kStoreRequest) Start<StoreCall>(request);
}

template <typename Call>
void EarlyStarter::Start(const std::string& request) {
  decltype(Call::request) message;
  if (!message.ParseFromString(request) || !message.transfer().has_control()) return;
  const auto meeting = std::make_shared<Meeting<Call>>();
  posted_ = message.transfer().control();
  meeting_ = meeting;
  // The worker cancels it through its control entry.
  StartTransfer(depot_, message, std::make_shared<std::atomic<bool>>(false),
                [meeting](typename Call::Result result) { meeting->SetResult(std::move(result)); });
}

template <typename Call>
bool EarlyStarter::Join(const std::shared_ptr<Call>& call) {
  const absl::MutexLock lock(&mutex_);
  Collect();  // The call may have overtaken our own thread.
  const v1::Control& control = call->request.transfer().control();
  auto* const meeting = std::get_if<std::shared_ptr<Meeting<Call>>>(&meeting_);
  if (meeting == nullptr || *meeting == nullptr || control.entry() != posted_.entry() ||
      control.serial() != posted_.serial()) {
    return false;
  }
  std::exchange(*meeting, nullptr)->SetCall(call);
  return true;
}

template bool EarlyStarter::Join(const std::shared_ptr<LoadCall>&);
template bool EarlyStarter::Join(const std::shared_ptr<StoreCall>&);

}  // namespace kvdepot::service
