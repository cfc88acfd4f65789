// What the loops are given. Every size has been checked, and every array is in row-major order.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace tfsafeops {

using Index = std::int64_t;

// Users' graphs hold these numbers.
enum Cell { kLstm, kGru, kResetAfterGru, kCellCount };
enum Activation {
  kTanh,
  kSigmoid,
  kKeras2HardSigmoid,
  kKeras3HardSigmoid,
  kRelu,
  kActivationCount
};

constexpr int kMaxStates = 2, kMaxValues = 2, kMaxGates = 4, kMaxSlopes = 6;
constexpr int kMaxPeepholes = 3, kMaxNorms = 5;

// The counts of _recurrence/equations.py.
constexpr int StateCount(Cell cell) { return cell == kLstm ? 2 : 1; }
constexpr int GateCount(Cell cell) { return cell == kLstm ? 4 : 3; }
constexpr int SlopeCount(Cell cell) { return cell == kLstm ? 6 : 5; }
constexpr int NormCount(Cell cell) { return cell == kLstm ? 5 : 3; }
constexpr int PeepholeOf(int gate) { return gate < 2 ? gate : 2; }

struct Threads {
  int count;
  // Calls the function for each of so many tasks, and returns when all are done.
  std::function<void(Index, const std::function<void(Index)>&)> run;
};

template <typename T>
struct Masks {
  const T* data;  // [batch, count, size]
  int count;      // 0, 1, or one for each gate
};

// Those of _recurrence/extras.py. Each may be null.
template <typename T>
struct Extras {
  const T* projection;  // [units, outputs]
  const T* peepholes;   // [3 * units]
  const T *gains, *shifts;
  const T *cell_clip, *projection_clip;
  const T *candidate_masks, *zoneout[kMaxStates], *state_masks[kMaxStates];  // [steps, batch, size]
};

template <typename T>
struct Recurrence {
  Cell cell;
  Index batch, steps, units, outputs;
  const T* recurrent_kernel;  // [outputs, gates * units]
  Masks<T> recurrent_masks;
  const std::uint8_t* present;  // [steps, batch], or null
  Extras<T> extras;

  Index StateSize(int state) const { return state ? units : outputs; }
  int Values() const { return 1 + (cell == kGru || extras.projection); }
  bool HasOther() const { return cell == kResetAfterGru || extras.projection; }
  int Peepholes() const { return extras.peepholes ? kMaxPeepholes : 0; }
  int Norms() const { return extras.gains ? NormCount(cell) : 0; }
  int VectorParts() const { return Peepholes() + 2 * Norms(); }

  // What equations.h notes for one sequence in one step.
  Index NoteColumns() const {
    return (Peepholes() + !!extras.cell_clip) * units + Norms() * (units + 1) +
           !!extras.projection_clip * outputs;
  }
};

template <typename T>
struct Forward : Recurrence<T> {
  Activation activation, gate;
  Index features;
  const T* inputs;          // [batch, steps, features]
  const T* kernel;          // [features, gates * units]
  const T* bias;            // [gates * units], or null
  const T* recurrent_bias;  // the same
  Masks<T> input_masks;
  const T* first[kMaxStates];  // [batch, size]

  T* last[kMaxStates];    // [batch, size]
  T* sequence;            // [batch, steps, outputs], or null
  T* values[kMaxValues];  // [batch, steps, outputs and then units]; null unless a record is wanted
  T* slopes[kMaxSlopes];  // [steps, batch, units]; the same
  T* notes;               // [steps, batch, NoteColumns()]; the same
};

template <typename T>
struct Backward : Recurrence<T> {
  const T *slopes[kMaxSlopes], *notes;
  const T* of_last[kMaxStates];  // [batch, size]
  const T* of_sequence;          // [batch, steps, outputs], or null

  T* of_first[kMaxStates];  // [batch, size]
  struct Columns {
    T* data;  // `units` columns of a [batch, steps, stride]
    Index stride;
  } of_sums[kMaxGates];
  // Of the projection's result, or of the inputs' share of a candidate with reset_after.
  T* of_other;    // [batch, steps, outputs]
  T* of_vectors;  // of the peepholes, gains and shifts: [batch, VectorParts() * units]
};

// Each returns false if memory ran out.
template <typename T>
struct Loops {
  bool (*forward)(const Forward<T>&, const Threads&);
  bool (*backward)(const Backward<T>&, const Threads&);
};

// noised = (sums + Gaussian noise) * factor
struct Noise {
  std::uint32_t key[6], stream;
  int rare_bits;
  float deviation, factor;
  const float* sums;
  float* noised;
  Index size;
};

// An example's gradient is the sum of its terms' outer products. Its squared norm is then that of
// the two factors' Gram matrices, dotted.
struct Grams {
  Index examples, terms, widths[2];
  const float* factors[2];  // [examples, terms, width]
  float* products;          // [examples, terms], whose rows add up to the squared norms
  float* diagonals[2];      // [examples, terms]
};

struct InstructionSet {
  const char* name;
  Loops<float> floats;
  Loops<double> doubles;
  void (*add_noise)(const Noise&, const Threads&);
  void (*multiply_grams)(const Grams&, const Threads&);
};

extern const InstructionSet kBaseline, kAvx2, kAvx512;

// Those that this CPU has, the fastest first.
std::vector<const InstructionSet*> SupportedInstructionSets();

// The random problems on which an instruction set must agree with the baseline.
struct Trial {
  int problems;
  Index most_sequences, most_steps;
  const Threads& threads;
};

struct Verdicts {
  std::vector<const InstructionSet*> trusted, distrusted;
};

Verdicts Judge(const std::vector<const InstructionSet*>& sets, const Trial& trial);

// On this CPU's sets, from a short trial at the first call.
const Verdicts& Checked();

// At first, the fastest that is trusted.
std::atomic<const InstructionSet*>& Chosen();

}  // namespace tfsafeops
