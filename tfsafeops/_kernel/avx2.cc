#include "standard.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace tfsafeops {
namespace {
constexpr int kVectorBytes = 32, kTileVectors = 2;
#include "loops.h"
}  // namespace

const InstructionSet kAvx2 = Named("AVX2");

}  // namespace tfsafeops

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
