#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

namespace kvdepot::test {

// The shared library's definition of a function or method that this program defines too.
template <auto kOurs>
auto Next() {
  static const auto kTheirs = [] {
    auto function = kOurs;
    void* address = nullptr;  // A pointer to a method that is not virtual starts with it too.
    std::memcpy(static_cast<void*>(&address), static_cast<const void*>(&function), sizeof address);
    Dl_info symbol{};
    if (dladdr(address, &symbol) == 0 || symbol.dli_sname == nullptr) std::abort();
    address = dlsym(RTLD_NEXT, symbol.dli_sname);
    if (address == nullptr) std::abort();
    std::memcpy(static_cast<void*>(&function), static_cast<const void*>(&address), sizeof address);
    return function;
  }();
  return kTheirs;
}

}  // namespace kvdepot::test
