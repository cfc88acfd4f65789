// The vectors that every CPU of the architecture has, and which others this one has.
#include "standard.h"

namespace tfsafeops {
namespace {
#ifdef __aarch64__
constexpr int kVectorBytes = 16, kTileVectors = 3;
constexpr char kName[] = "NEON";
#else
constexpr int kVectorBytes = 16, kTileVectors = 2;
constexpr char kName[] = "128-bit vectors";
#endif
#include "loops.h"
}  // namespace

const InstructionSet kBaseline = Named(kName);

std::vector<const InstructionSet*> SupportedInstructionSets() {
  std::vector<const InstructionSet*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) sets.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2);
  }
#endif
  sets.push_back(&kBaseline);
  return sets;
}

}  // namespace tfsafeops
