#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <forward_list>
#include <new>

namespace tfsafeops {

// Touching fresh memory one small page at a time can take a third as long as the recurrence.
inline void PreferLargePages(void* data, std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kLargePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t start = (address + kLargePage - 1) / kLargePage * kLargePage;
  const std::uintptr_t end = (address + bytes) / kLargePage * kLargePage;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

// Aligned for any vector. It holds null if memory ran out.
class Memory {
 public:
  explicit Memory(std::size_t bytes) {
    if (posix_memalign(&data_, 64, bytes + !bytes) != 0) data_ = nullptr;
    if (data_) PreferLargePages(data_, bytes);
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() { free(data_); }

  void* data() const { return data_; }

 private:
  void* data_;
};

// Memory that is freed all at once.
class Arena {
 public:
  void* Zeros(std::size_t bytes) {
    blocks_.emplace_front(bytes);
    if (!blocks_.front().data()) throw std::bad_alloc();
    return std::memset(blocks_.front().data(), 0, bytes);
  }

 private:
  std::forward_list<Memory> blocks_;
};

}  // namespace tfsafeops
