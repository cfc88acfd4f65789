// Runs the kernel's loops on arrays of exactly the stated sizes, for a sanitizer to watch, and
// compares every instruction set of this CPU with the baseline in float64. The shapes of the other
// sets' tiles run in the compiler's generic vectors.
#include <cmath>
#include <cstdio>
#include <deque>
#include <random>
#include <thread>
#include <vector>

#include "standard.h"

namespace tfsafeops {
namespace like_avx512 {
constexpr int kVectorBytes = 64, kTileVectors = 4;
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

// Returns all results of the problem that `seed` draws.
template <typename T>
std::vector<double> Results(const Loops<T>& loops, int seed) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return int(random() % end); };
  std::deque<std::vector<T>> given, found;
  const auto input = [&](Index size, double scale = 1) {
    given.emplace_back(size);
    for (T& each : given.back()) each = scale * (below(2001) - 1000) / 1000;
    return given.back().data();
  };
  const auto output = [&](Index size) {
    return found.emplace_back(size, NAN), found.back().data();
  };

  Forward<T> f{};
  f.cell = Cell(seed % kCellCount);
  // Rounding could put a float32 on the other side of a corner.
  f.activation = Activation(below(2)), f.gate = kSigmoid;
  f.batch = 1 + below(seed % 4 ? 14 : 110), f.steps = below(12);
  f.units = 1 + below(90), f.features = below(40);
  const int gates = GateCount(f.cell);
  const Index state = f.batch * f.units, sequence = state * f.steps, columns = gates * f.units;
  const auto masks = [&](Index size) {
    const int count = below(3) ? below(2) : gates;
    return Masks<T>{input(f.batch * count * size), count};
  };
  std::vector<std::uint8_t> present(f.steps * f.batch);
  for (auto& flag : present) flag = below(4) > 0;
  f.present = below(2) ? present.data() : nullptr;
  f.inputs = input(f.batch * f.steps * f.features);
  f.kernel = input(f.features * columns, 0.3), f.recurrent_kernel = input(f.units * columns, 0.2);
  f.bias = below(2) ? input(columns) : nullptr;
  f.recurrent_bias = f.cell == kResetAfterGru && f.bias ? input(columns) : nullptr;
  f.input_masks = masks(f.features), f.recurrent_masks = masks(f.units);
  f.sequence = below(2) ? output(sequence) : nullptr;

  Backward<T> b{};
  static_cast<Recurrence<T>&>(b) = f;
  b.of_sequence = f.sequence ? input(sequence) : nullptr;
  for (int k = 0; k < StateCount(f.cell); ++k) {
    f.first[k] = input(state), f.last[k] = output(state);
    b.of_last[k] = input(state), b.of_first[k] = output(state);
  }
  for (int k = 0; k < ProductCount(f.cell); ++k) f.values[k] = output(sequence);
  for (int k = 0; k < SlopeCount(f.cell); ++k) b.slopes[k] = f.slopes[k] = output(sequence);
  for (int k = 0; k < SumCount(f.cell); ++k) b.of_sums[k] = {output(sequence), f.units};
  if (!loops.forward(f, kThreads) || !loops.backward(b, kThreads)) std::abort();

  std::vector<double> all;
  for (const auto& each : found) all.insert(all.end(), each.begin(), each.end());
  return all;
}

bool Agree(const std::vector<double>& found, const std::vector<double>& expected,
           double tolerance) {
  const auto close = [&](double a, double b) { return std::abs(a - b) <= tolerance; };
  return std::equal(found.begin(), found.end(), expected.begin(), expected.end(), close);
}

}  // namespace tfsafeops

int main() {
  using namespace tfsafeops;
  std::vector<InstructionSet> sets{like_avx512::Named("like AVX-512"),
                                   like_neon::Named("like NEON")};
  for (const InstructionSet* set : SupportedInstructionSets()) sets.push_back(*set);
  for (int seed = 0; seed < 36; ++seed) {
    const auto expected = Results(kBaseline.doubles, seed);
    for (const auto& set : sets) {
      if (!Agree(Results(set.floats, seed), expected, 2e-5) ||
          !Agree(Results(set.doubles, seed), expected, 1e-13)) {
        return std::printf("%s disagrees on problem %d\n", set.name, seed), 1;
      }
    }
  }
  for (const auto& set : sets) std::printf("%s agrees\n", set.name);
}
