#include "standard.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

namespace tfsafeops {
namespace {
constexpr int kVectorBytes = 64, kTileVectors = 3;
#include "loops.h"
}  // namespace

const InstructionSet kAvx512 = Named("AVX-512");

}  // namespace tfsafeops

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
