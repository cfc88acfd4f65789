// Runs the kernel's own check at length, for a sanitizer to watch. The shapes of the tiles of
// instruction sets that this CPU may lack run in the compiler's generic vectors.
#include <cstdio>
#include <thread>

#include "standard.h"

namespace tfsafeops {
namespace like_avx512 {
constexpr int kVectorBytes = 64, kTileVectors = 3;
#include "loops.h"
}  // namespace like_avx512
namespace like_neon {
constexpr int kVectorBytes = 16, kTileVectors = 3;
#include "loops.h"
}  // namespace like_neon

const Threads kThreads{3, [](Index count, const std::function<void(Index)>& task) {
                         std::vector<std::thread> threads;
                         for (Index index = 0; index < count; ++index)
                           threads.emplace_back(task, index);
                         for (auto& thread : threads) thread.join();
                       }};

bool SlightlyWrong(const Backward<float>& problem, const Threads& threads) {
  const bool ok = kBaseline.floats.backward(problem, threads);
  problem.of_first[0][0] += 0.01;
  return ok;
}

}  // namespace tfsafeops

int main() {
  using namespace tfsafeops;
  InstructionSet wrong = kBaseline;
  wrong.name = "wrong", wrong.floats.backward = SlightlyWrong;
  const InstructionSet others[] = {like_avx512::Named("like AVX-512"),
                                   like_neon::Named("like NEON"), wrong};
  auto sets = SupportedInstructionSets();
  for (const InstructionSet& set : others) sets.push_back(&set);
  // The second is the trial that users' machines run.
  for (const Trial& trial : {Trial{24, 110, 6, kThreads}, Trial{6, 14, 2, kThreads}}) {
    const Verdicts verdicts = Judge(sets, trial);
    for (const InstructionSet* set : verdicts.trusted) std::printf("%s agrees\n", set->name);
    for (const InstructionSet* set : verdicts.distrusted) std::printf("%s disagrees\n", set->name);
  }
}
