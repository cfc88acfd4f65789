// The two ops of the recurrence. Users' exported graphs hold their names and definitions, so they
// can only gain attributes with defaults, and lists that are empty by default.
#include "op.h"

namespace tfsafeops {
namespace {

constexpr int kExtraCount = 11;

const Loops<float>& LoopsOf(float) { return Chosen().load()->floats; }
const Loops<double>& LoopsOf(double) { return Chosen().load()->doubles; }

template <typename T>
Masks<T> TakeMasks(Call& call, const char* name, const Recurrence<T>& problem, Index size) {
  if (call.SkipAbsent()) return {nullptr, 0};
  const T* data = call.Input<T>(name, {problem.batch, kAnySize, size});
  const Index count = call.Size(1);
  Require(count == 1 || count == GateCount(problem.cell),
          "The layer needs one dropout mask, or one for each gate.");
  return {data, int(count)};
}

// Takes the inputs that both ops have, once the batch and the steps are known.
template <typename T>
void TakeRecurrence(Call& call, Recurrence<T>& p) {
  p.recurrent_kernel = call.Input<T>("a recurrent kernel", {kAnySize, kAnySize});
  p.outputs = call.Size(0), p.units = call.Size(1) / GateCount(p.cell);
  Require(p.outputs > 0 && p.units > 0 && call.Size(1) % GateCount(p.cell) == 0,
          "The layer needs a recurrent kernel of the shape [outputs, gates * units].");
  p.recurrent_masks = TakeMasks(call, "recurrent masks", p, p.outputs);
  p.present = call.Optional<std::uint8_t>("a mask", {p.steps, p.batch});
}

template <typename T>
void TakeExtras(Call& call, Recurrence<T>& p) {
  Extras<T>& extras = p.extras;
  extras.projection = call.Optional<T>("a projection", {p.units, p.outputs});
  extras.peepholes = call.Optional<T>("peepholes", {kMaxPeepholes * p.units});
  extras.gains = call.Optional<T>("gains", {NormCount(p.cell) * p.units});
  extras.shifts = call.Optional<T>("shifts", {NormCount(p.cell) * p.units});
  extras.cell_clip = call.Optional<T>("a cell_clip", {});
  extras.projection_clip = call.Optional<T>("a projection_clip", {});
  extras.candidate_masks = call.Optional<T>("candidate masks", {p.steps, p.batch, p.units});
  for (const T** masks : {extras.zoneout, extras.state_masks}) {
    for (int k = 0; k < kMaxStates; ++k) {
      masks[k] = call.Optional<T>("masks for a state", {p.steps, p.batch, p.StateSize(k)});
    }
  }
  Require(p.cell == kLstm || !(extras.projection || extras.peepholes || extras.cell_clip),
          "The layer is a GRU, which has no projection, peepholes or cell_clip.");
  if (!extras.projection) extras.projection_clip = nullptr;
}

// What the two ops have in common. `Op` has a `RunIn<T>`, which says whether memory sufficed.
template <typename Op>
class RecurrenceOp {
 public:
  static const char* Subject() { return "The layer"; }

  void Run(Call& call) const {
    const Op& op = static_cast<const Op&>(*this);
    const bool is_double = call.NextType() == kDouble;
    if (!(is_double ? op.template RunIn<double>(call) : op.template RunIn<float>(call))) {
      throw std::bad_alloc();
    }
  }

 protected:
  explicit RecurrenceOp(TF_OpKernelConstruction* construction)
      : cell_(Cell(Attribute(construction, "cell", kCellCount))),
        has_extras_(Attribute(construction, "extra_count", kExtraCount + 1)) {}

  template <typename T>
  void TakeLastInputs(Call& call, Recurrence<T>& p) const {
    if (has_extras_) TakeExtras(call, p);
    Require(p.extras.projection || p.outputs == p.units,
            "The layer needs a recurrent kernel of the shape [units, gates * units].");
  }

  const Cell cell_;
  const bool has_extras_;
};

class ForwardOp : public RecurrenceOp<ForwardOp> {
 public:
  explicit ForwardOp(TF_OpKernelConstruction* construction)
      : RecurrenceOp(construction),
        activation_(Activation(Attribute(construction, "activation", kActivationCount))),
        gate_(Activation(Attribute(construction, "gate", kActivationCount))),
        sequence_(Attribute(construction, "sequences", 2)),
        record_(Attribute(construction, "records", kMaxValues + kMaxSlopes + 2)) {}

  template <typename T>
  bool RunIn(Call& call) const {
    Forward<T> p{};
    p.cell = cell_, p.activation = activation_, p.gate = gate_;
    p.inputs = call.Input<T>("inputs", {kAnySize, kAnySize, kAnySize});
    p.batch = call.Size(0), p.steps = call.Size(1), p.features = call.Size(2);
    TakeRecurrence(call, p);
    const Index columns = GateCount(cell_) * p.units;
    p.kernel = call.Input<T>("a kernel", {p.features, columns});
    p.bias = call.Optional<T>("a bias", {columns});
    p.recurrent_bias = call.Optional<T>("a recurrent bias", {columns});
    Require(!p.recurrent_bias || cell_ == kResetAfterGru, "This cell has no recurrent bias.");
    p.input_masks = TakeMasks(call, "input masks", p, p.features);
    const int states = StateCount(cell_);
    for (int k = 0; k < states; ++k) {
      p.first[k] = call.Input<T>("a state", {p.batch, p.StateSize(k)});
    }
    TakeLastInputs(call, p);

    for (int k = 0; k < states; ++k) p.last[k] = call.Output<T>({p.batch, p.StateSize(k)});
    if (sequence_) p.sequence = call.Output<T>({p.batch, p.steps, p.outputs});
    for (int k = 0; record_ && k < p.Values(); ++k) {
      p.values[k] = call.Output<T>({p.batch, p.steps, p.StateSize(k)});
    }
    for (int k = 0; record_ && k < SlopeCount(cell_); ++k) {
      p.slopes[k] = call.Output<T>({p.steps, p.batch, p.units});
    }
    if (record_ && has_extras_) p.notes = call.Output<T>({p.steps, p.batch, p.NoteColumns()});
    call.RequireNoMore();
    return !p.batch || LoopsOf(T{}).forward(p, call.threads());
  }

 private:
  const Activation activation_, gate_;
  const bool sequence_, record_;
};

class BackwardOp : public RecurrenceOp<BackwardOp> {
 public:
  explicit BackwardOp(TF_OpKernelConstruction* construction)
      : RecurrenceOp(construction), blocks_(Attribute(construction, "blocks", kMaxGates + 3)) {}

  template <typename T>
  bool RunIn(Call& call) const {
    Backward<T> p{};
    p.cell = cell_;
    Shape shape{kAnySize, kAnySize, kAnySize};
    for (int k = 0; k < SlopeCount(cell_); ++k) {
      p.slopes[k] = call.Input<T>("a record", shape);
      shape = {call.Size(0), call.Size(1), call.Size(2)};
    }
    p.steps = shape[0], p.batch = shape[1];
    if (has_extras_) p.notes = call.Input<T>("a record", {p.steps, p.batch, kAnySize});
    const Index note_columns = has_extras_ ? call.Size(2) : 0;
    TakeRecurrence(call, p);
    p.of_sequence = call.Optional<T>("a gradient of its outputs", {p.batch, p.steps, p.outputs});
    const int states = StateCount(cell_), gates = GateCount(cell_);
    for (int k = 0; k < states; ++k) {
      p.of_last[k] = call.Input<T>("a gradient of its state", {p.batch, p.StateSize(k)});
    }
    TakeLastInputs(call, p);
    Require(shape[2] == p.units && note_columns == p.NoteColumns(),
            "The layer's record does not fit its weights.");

    for (int k = 0; k < states; ++k) p.of_first[k] = call.Output<T>({p.batch, p.StateSize(k)});
    // The blocks of _recurrence/operands.py: only the first can hold several gates.
    const bool by_gate = blocks_ == gates + p.HasOther() + !!p.VectorParts();
    for (int gate = 0; gate < gates;) {
      const int count = gate || by_gate ? 1 : cell_ == kLstm ? 4 : 2;
      T* block = call.Output<T>({p.batch, p.steps, count * p.units});
      for (int k = 0; k < count; ++k) {
        p.of_sums[gate++] = {p.batch && p.steps ? block + k * p.units : nullptr, count * p.units};
      }
    }
    if (p.HasOther()) p.of_other = call.Output<T>({p.batch, p.steps, p.outputs});
    if (p.VectorParts()) p.of_vectors = call.Output<T>({p.batch, 1, p.VectorParts() * p.units});
    call.RequireNoMore();
    return !p.batch || LoopsOf(T{}).backward(p, call.threads());
  }

 private:
  const int blocks_;
};

const Registration<ForwardOp> kForward({
    "TfsafeopsRecurrenceV1",
    {"inputs: T", "recurrent_kernel: T", "recurrent_masks: T", "present: bool", "kernel: T",
     "bias: T", "recurrent_bias: T", "input_masks: T", "first: states * T",
     "extras: extra_count * T"},
    {"last: states * T", "sequence: sequences * T", "record: records * T"},
    {"T: {float, double}", "cell: int", "states: int >= 1", "activation: int", "gate: int",
     "sequences: int >= 0", "records: int >= 0", "extra_count: int >= 0 = 0"},
});

const Registration<BackwardOp> kBackward({
    "TfsafeopsRecurrenceGradV1",
    {"record: slopes * T", "recurrent_kernel: T", "recurrent_masks: T", "present: bool",
     "of_sequence: T", "of_last: states * T", "extras: extra_count * T"},
    {"of_first: states * T", "of_sums: blocks * T"},
    {"T: {float, double}", "cell: int", "states: int >= 1", "slopes: int >= 1", "blocks: int >= 1",
     "extra_count: int >= 0 = 0"},
});

}  // namespace
}  // namespace tfsafeops
