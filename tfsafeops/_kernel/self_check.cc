// No instruction set is used until it has given the baseline's results on this CPU.
#include <cmath>
#include <deque>
#include <random>

#include "problem.h"

namespace tfsafeops {
namespace {

// Returns all results of the problem that `seed` draws. Its arrays have exactly the stated sizes.
template <typename T>
std::vector<T> Results(const Loops<T>& loops, int seed, const Trial& trial) {
  std::mt19937 random(seed);
  const auto below = [&](Index end) { return Index(random() % end); };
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
  f.activation = Activation(seed % kActivationCount), f.gate = kSigmoid;
  f.batch = 1 + below(seed % 4 ? 14 : trial.most_sequences);
  f.steps = 2 + below(trial.most_steps - 1);
  // The first problem of each cell is plain, and the second has every variant.
  const auto maybe = [&] { return seed < 2 * kCellCount ? seed >= kCellCount : below(2) > 0; };
  const bool is_lstm = f.cell == kLstm, projects = is_lstm && maybe(), norms = maybe();
  f.units = (norms ? 8 : 1) + below(90), f.features = below(20);
  f.outputs = projects ? 1 + below(90) : f.units;
  const int gates = GateCount(f.cell);
  const Index places = f.batch * f.steps, columns = gates * f.units;
  const auto masks = [&](Index size) {
    const int count = below(3) ? below(2) : gates;
    return Masks<T>{input(f.batch * count * size), count};
  };
  std::vector<std::uint8_t> present(places);
  for (auto& flag : present) flag = below(4) > 0;
  f.present = maybe() ? present.data() : nullptr;
  f.inputs = input(places * f.features);
  f.kernel = input(f.features * columns, 0.3), f.recurrent_kernel = input(f.outputs * columns, 0.2);
  f.bias = maybe() || norms ? input(columns) : nullptr;
  f.recurrent_bias = f.cell == kResetAfterGru && f.bias ? input(columns) : nullptr;
  f.input_masks = masks(f.features), f.recurrent_masks = masks(f.outputs);

  const T limit = 0.7;
  Extras<T>& extras = f.extras;
  if (projects) extras.projection = input(f.units * f.outputs, 0.2);
  if (projects && maybe()) extras.projection_clip = &limit;
  if (is_lstm && maybe()) extras.peepholes = input(kMaxPeepholes * f.units);
  if (is_lstm && maybe()) extras.cell_clip = &limit;
  if (norms) extras.gains = input(NormCount(f.cell) * f.units);
  if (norms) extras.shifts = input(NormCount(f.cell) * f.units);
  if (maybe()) extras.candidate_masks = input(places * f.units);
  for (int k = 0; k < StateCount(f.cell); ++k) {
    if (maybe()) extras.zoneout[k] = input(places * f.StateSize(k), 0.3);
    if (maybe()) extras.state_masks[k] = input(places * f.StateSize(k));
  }

  Backward<T> b{};
  static_cast<Recurrence<T>&>(b) = f;
  if (maybe()) f.sequence = output(places * f.outputs), b.of_sequence = input(places * f.outputs);
  for (int k = 0; k < StateCount(f.cell); ++k) {
    const Index size = f.batch * f.StateSize(k);
    f.first[k] = input(size), f.last[k] = output(size);
    b.of_last[k] = input(size), b.of_first[k] = output(size);
  }
  for (int k = 0; k < f.Values(); ++k) f.values[k] = output(places * f.StateSize(k));
  for (int k = 0; k < SlopeCount(f.cell); ++k) b.slopes[k] = f.slopes[k] = output(places * f.units);
  b.notes = f.notes = output(places * f.NoteColumns());
  for (int k = 0; k < gates; ++k) b.of_sums[k] = {output(places * f.units), f.units};
  if (f.HasOther()) b.of_other = output(places * f.outputs);
  b.of_vectors = output(f.batch * f.VectorParts() * f.units);
  if (!loops.forward(f, trial.threads) || !loops.backward(b, trial.threads)) throw std::bad_alloc();

  std::vector<T> all;
  for (const auto& each : found) all.insert(all.end(), each.begin(), each.end());
  return all;
}

// Returns noised sums, and then the results of their Gram matrices.
std::vector<float> Results(const InstructionSet& set, int seed, const Trial& trial) {
  std::mt19937 random(seed);
  const Index terms = 1 + random() % 14, left = 1 + random() % 70, right = random() % 70;
  const Index rows = 2 * terms, size = rows * (left + right);
  const std::vector<float> sums(size, 1);
  std::vector<float> noised(size), found(3 * rows);
  const std::uint32_t word = random();
  // With one rare bit, half of the numbers are drawn again.
  set.add_noise({{word}, word, seed % 2 ? 1 : 26, 2, 0.1, sums.data(), noised.data(), size},
                trial.threads);
  float *const factors = noised.data(), *const results = found.data();
  set.multiply_grams({2, terms, {left, right}, {factors, factors + rows * left}, results,
                      {results + rows, results + 2 * rows}},
                     trial.threads);
  noised.insert(noised.end(), found.begin(), found.end());
  return noised;
}

template <typename Functions>
bool Agree(const Functions& tried, const Functions& baseline, const Trial& trial, double tolerance) {
  const auto close = [&](auto a, auto b) {
    return std::abs(a - b) <= tolerance * (1 + std::abs(b));
  };
  for (int seed = 0; seed < trial.problems; ++seed) {
    const auto found = Results(tried, seed, trial), expected = Results(baseline, seed, trial);
    if (!std::equal(found.begin(), found.end(), expected.begin(), close)) return false;
  }
  return true;
}

}  // namespace

Verdicts Judge(const std::vector<const InstructionSet*>& sets, const Trial& trial) {
  Verdicts verdicts;
  for (const InstructionSet* set : sets) {
    const bool agrees = set == &kBaseline || (Agree(set->floats, kBaseline.floats, trial, 2e-4) &&
                                              Agree(set->doubles, kBaseline.doubles, trial, 1e-12) &&
                                              Agree(*set, kBaseline, trial, 2e-4));
    (agrees ? verdicts.trusted : verdicts.distrusted).push_back(set);
  }
  return verdicts;
}

const Verdicts& Checked() {
  static const Threads alone{1, [](Index count, const std::function<void(Index)>& task) {
                               for (Index index = 0; index < count; ++index) task(index);
                             }};
  static const Verdicts verdicts =
      Judge(SupportedInstructionSets(), {2 * kCellCount, 14, 2, alone});
  return verdicts;
}

std::atomic<const InstructionSet*>& Chosen() {
  static std::atomic<const InstructionSet*> chosen{Checked().trusted.front()};
  return chosen;
}

}  // namespace tfsafeops
