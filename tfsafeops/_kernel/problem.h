// What the loops are given. Every size has been checked, and every array is in row-major order.
#pragma once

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

constexpr int kMaxStates = 2, kMaxProducts = 2, kMaxGates = 4, kMaxSlopes = 6;

// The counts of recurrence/equations.py.
constexpr int StateCount(Cell cell) { return cell == kLstm ? 2 : 1; }
constexpr int ProductCount(Cell cell) { return cell == kGru ? 2 : 1; }
constexpr int GateCount(Cell cell) { return cell == kLstm ? 4 : 3; }
constexpr int SlopeCount(Cell cell) { return cell == kLstm ? 6 : 5; }
// With reset_after, the inputs' share of the candidate has a gradient of its own.
constexpr int SumCount(Cell cell) { return cell == kGru ? 3 : 4; }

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

template <typename T>
struct Recurrence {
  Cell cell;
  Index batch, steps, units;
  const T* recurrent_kernel;  // [units, gates * units]
  Masks<T> recurrent_masks;
  const std::uint8_t* present;  // [steps, batch], or null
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
  const T* first[kMaxStates];  // [batch, units]

  T* last[kMaxStates];      // [batch, units]
  T* sequence;              // [batch, steps, units], or null
  T* values[kMaxProducts];  // [batch, steps, units]; null unless a record is wanted
  T* slopes[kMaxSlopes];    // [steps, batch, units]; the same
};

template <typename T>
struct Backward : Recurrence<T> {
  const T* slopes[kMaxSlopes];   // [steps, batch, units]
  const T* of_last[kMaxStates];  // [batch, units]
  const T* of_sequence;          // [batch, steps, units], or null

  T* of_first[kMaxStates];  // [batch, units]
  struct Columns {
    T* data;  // `units` columns of a [batch, steps, stride]
    Index stride;
  } of_sums[kMaxGates];
};

// Each returns false if memory ran out.
template <typename T>
struct Loops {
  bool (*forward)(const Forward<T>&, const Threads&);
  bool (*backward)(const Backward<T>&, const Threads&);
};

struct InstructionSet {
  const char* name;
  Loops<float> floats;
  Loops<double> doubles;
};

extern const InstructionSet kBaseline, kAvx2, kAvx512;

// Those that this CPU has, the fastest first.
std::vector<const InstructionSet*> SupportedInstructionSets();

}  // namespace tfsafeops
