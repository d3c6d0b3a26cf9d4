// The distribution's Abseil is not instrumented, so ThreadSanitizer cannot see what its locks
// order. These definitions take the place of the library's, call them, and tell it. The variants
// with a timeout are missing because the library turns them into those with a deadline.

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include "tests/sanitizers/next.h"
#include "tests/sanitizers/tsan_interface.h"

namespace {

using kvdepot::test::Next;

enum class Hold { kNone, kShared, kExclusive };

// Readers leave their mark at another address, so that they are not ordered among themselves.
const void* ReadersOf(const absl::Mutex* mutex) { return reinterpret_cast<const char*>(mutex) + 1; }

void Acquire(const absl::Mutex* mutex, Hold hold) {
  if (hold != Hold::kNone) __tsan_acquire(mutex);
  if (hold == Hold::kExclusive) __tsan_acquire(ReadersOf(mutex));
}

// Spans a call that gives up one hold on the mutex, and returns with another. Meanwhile accesses
// are not checked: the library evaluates the waiters' conditions there, under the lock.
class Exchange {
 public:
  Exchange(const absl::Mutex* mutex, Hold before, Hold after) : mutex_(mutex), after_(after) {
    if (before != Hold::kNone) __tsan_release(before == Hold::kShared ? ReadersOf(mutex) : mutex);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  }
  Exchange(const Exchange&) = delete;
  ~Exchange() {
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    Acquire(mutex_, after_);
  }

 private:
  const absl::Mutex* const mutex_;
  const Hold after_;
};

}  // namespace

// The analysis cannot follow a pointer to a method.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wthread-safety-analysis"
#endif

namespace absl {
ABSL_NAMESPACE_BEGIN

void Mutex::Lock() {
  const Exchange exchange(this, Hold::kNone, Hold::kExclusive);
  (this->*Next<&Mutex::Lock>())();
}

bool Mutex::TryLock() {
  const bool locked = (this->*Next<&Mutex::TryLock>())();
  if (locked) Acquire(this, Hold::kExclusive);
  return locked;
}

void Mutex::LockWhen(const Condition& cond) {
  const Exchange exchange(this, Hold::kNone, Hold::kExclusive);
  (this->*Next<&Mutex::LockWhen>())(cond);
}

bool Mutex::LockWhenWithDeadline(const Condition& cond, Time deadline) {
  const Exchange exchange(this, Hold::kNone, Hold::kExclusive);
  return (this->*Next<&Mutex::LockWhenWithDeadline>())(cond, deadline);
}

void Mutex::Unlock() {
  const Exchange exchange(this, Hold::kExclusive, Hold::kNone);
  (this->*Next<&Mutex::Unlock>())();
}

void Mutex::ReaderLock() {
  const Exchange exchange(this, Hold::kNone, Hold::kShared);
  (this->*Next<&Mutex::ReaderLock>())();
}

void Mutex::ReaderUnlock() {
  const Exchange exchange(this, Hold::kShared, Hold::kNone);
  (this->*Next<&Mutex::ReaderUnlock>())();
}

void Mutex::Await(const Condition& cond) {
  const Exchange exchange(this, Hold::kExclusive, Hold::kExclusive);
  (this->*Next<&Mutex::Await>())(cond);
}

bool Mutex::AwaitWithDeadline(const Condition& cond, Time deadline) {
  const Exchange exchange(this, Hold::kExclusive, Hold::kExclusive);
  return (this->*Next<&Mutex::AwaitWithDeadline>())(cond, deadline);
}

bool CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout t) {
  const Exchange exchange(mutex, Hold::kExclusive, Hold::kExclusive);
  return (this->*Next<&CondVar::WaitCommon>())(mutex, t);
}

// A wait that finds the flag set takes no lock.
void Notification::Notify() {
  __tsan_release(&notified_yet_);
  (this->*Next<&Notification::Notify>())();
}

void Notification::WaitForNotification() const {
  (this->*Next<&Notification::WaitForNotification>())();
  __tsan_acquire(&notified_yet_);
}

bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  return WaitForNotificationWithDeadline(Now() + timeout);
}

bool Notification::WaitForNotificationWithDeadline(Time deadline) const {
  const bool notified = (this->*Next<&Notification::WaitForNotificationWithDeadline>())(deadline);
  if (notified) __tsan_acquire(&notified_yet_);
  return notified;
}

// Copies of a Status share their message, and the library counts them.
void Status::UnrefNonInlined(uintptr_t rep) {
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  Next<&Status::UnrefNonInlined>()(rep);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

ABSL_NAMESPACE_END
}  // namespace absl
