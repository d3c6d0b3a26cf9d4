// What we use of ThreadSanitizer's run-time library. Its header is not part of every toolchain.

#pragma once

extern "C" {
void __tsan_acquire(const void* address);
void __tsan_release(const void* address);
void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);
}
