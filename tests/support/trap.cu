// Preloaded into a daemon, this ruins its CUDA context on SIGUSR1, as a faulty kernel would.

#include <csignal>
#include <cstdio>
#include <thread>

namespace {

__global__ void Trap() { __trap(); }

void TrapOnSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  int signal = 0;
  sigwait(&signals, &signal);
  Trap<<<1, 1>>>();
  std::fprintf(stderr, "trapped: %s\n", cudaGetErrorName(cudaDeviceSynchronize()));
}

__attribute__((constructor)) void Start() {
  sigset_t signals;
  sigset_t before;
  sigfillset(&signals);  // The thread must not take the daemon's own.
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  std::thread(TrapOnSignal).detach();
  sigaddset(&before, SIGUSR1);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace
