// The two ops. Users' exported graphs hold their names and definitions, so a change needs new
// names.
#include <initializer_list>

#include "call.h"

namespace tfsafeops {

TensorFlow tf;

namespace {

std::atomic<const InstructionSet*> chosen{SupportedInstructionSets().front()};

const Loops<float>& LoopsOf(float) { return chosen.load()->floats; }
const Loops<double>& LoopsOf(double) { return chosen.load()->doubles; }

// An attribute that must be from 0 to `end - 1`.
int Attribute(TF_OpKernelConstruction* construction, const char* name, int end) {
  const Status status = NewStatus();
  std::int32_t value = 0;
  tf.OpKernelConstruction_GetAttrInt32(construction, name, &value, status.get());
  Check(status);
  if (value < 0 || value >= end) {
    throw Failure{kInvalidArgument, std::string("The attribute ") + name + " is out of range."};
  }
  return value;
}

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
void TakeRecurrence(Call& call, Recurrence<T>& problem) {
  problem.recurrent_kernel = call.Input<T>("a recurrent kernel", {kAnySize, kAnySize});
  const Index units = problem.units = call.Size(0), gates = GateCount(problem.cell);
  Require(units > 0 && call.Size(1) / gates == units && call.Size(1) % gates == 0,
          "The layer needs a recurrent kernel of the shape [units, gates * units].");
  problem.recurrent_masks = TakeMasks(call, "recurrent masks", problem, units);
  problem.present = call.Optional<std::uint8_t>("a mask", {problem.steps, problem.batch});
}

class ForwardOp {
 public:
  explicit ForwardOp(TF_OpKernelConstruction* construction)
      : cell_(Cell(Attribute(construction, "cell", kCellCount))),
        activation_(Activation(Attribute(construction, "activation", kActivationCount))),
        gate_(Activation(Attribute(construction, "gate", kActivationCount))),
        sequence_(Attribute(construction, "sequences", 2)),
        record_(Attribute(construction, "records", kMaxProducts + kMaxSlopes + 1)) {}

  template <typename T>
  bool Run(Call& call) const {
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
    for (int k = 0; k < StateCount(cell_); ++k) {
      p.first[k] = call.Input<T>("a state", {p.batch, p.units});
    }

    for (int k = 0; k < StateCount(cell_); ++k) p.last[k] = call.Output<T>({p.batch, p.units});
    if (sequence_) p.sequence = call.Output<T>({p.batch, p.steps, p.units});
    for (int k = 0; record_ && k < ProductCount(cell_); ++k) {
      p.values[k] = call.Output<T>({p.batch, p.steps, p.units});
    }
    for (int k = 0; record_ && k < SlopeCount(cell_); ++k) {
      p.slopes[k] = call.Output<T>({p.steps, p.batch, p.units});
    }
    call.RequireNoMore();
    return !p.batch || LoopsOf(T{}).forward(p, call.threads());
  }

 private:
  const Cell cell_;
  const Activation activation_, gate_;
  const bool sequence_, record_;
};

class BackwardOp {
 public:
  explicit BackwardOp(TF_OpKernelConstruction* construction)
      : cell_(Cell(Attribute(construction, "cell", kCellCount))),
        by_gate_(Attribute(construction, "blocks", kMaxGates + 1) == SumCount(cell_)) {}

  template <typename T>
  bool Run(Call& call) const {
    Backward<T> p{};
    p.cell = cell_;
    Shape shape{kAnySize, kAnySize, kAnySize};
    for (int k = 0; k < SlopeCount(cell_); ++k) {
      p.slopes[k] = call.Input<T>("a record", shape);
      shape = {call.Size(0), call.Size(1), call.Size(2)};
    }
    p.steps = shape[0], p.batch = shape[1];
    TakeRecurrence(call, p);
    Require(shape[2] == p.units, "The layer's record does not fit its recurrent kernel.");
    p.of_sequence = call.Optional<T>("a gradient of its outputs", {p.batch, p.steps, p.units});
    for (int k = 0; k < StateCount(cell_); ++k) {
      p.of_last[k] = call.Input<T>("a gradient of its state", {p.batch, p.units});
    }

    for (int k = 0; k < StateCount(cell_); ++k) p.of_first[k] = call.Output<T>({p.batch, p.units});
    // The blocks of recurrence/operands.py: only the first can hold several gates.
    for (int sum = 0; sum < SumCount(cell_);) {
      const int gates = sum || by_gate_ ? 1 : cell_ == kLstm ? 4 : 2;
      T* block = call.Output<T>({p.batch, p.steps, gates * p.units});
      for (int k = 0; k < gates; ++k) {
        p.of_sums[sum++] = {p.batch && p.steps ? block + k * p.units : nullptr, gates * p.units};
      }
    }
    call.RequireNoMore();
    return !p.batch || LoopsOf(T{}).backward(p, call.threads());
  }

 private:
  const Cell cell_;
  const bool by_gate_;
};

// No exception may reach TensorFlow.
template <typename Work, typename Context>
void Reporting(void (*fail)(Context*, TF_Status*), Context* context, Work work) {
  const Status status = NewStatus();
  try {
    return work();
  } catch (const Failure& failure) {
    tf.SetStatus(status.get(), failure.code, failure.message.c_str());
  } catch (const std::bad_alloc&) {
    tf.SetStatus(status.get(), kResourceExhausted, "The layer ran out of memory.");
  }
  fail(context, status.get());
}

template <typename Op>
void* Create(TF_OpKernelConstruction* construction) {
  Op* op = nullptr;
  Reporting(tf.OpKernelConstruction_Failure, construction, [&] { op = new Op(construction); });
  return op;
}

template <typename Op>
void Compute(void* state, TF_OpKernelContext* context) {
  Reporting(tf.OpKernelContext_Failure, context, [&] {
    const Op& op = *static_cast<Op*>(state);
    Call call(context);
    const bool is_double = call.NextType() == kDouble;
    if (!(is_double ? op.template Run<double>(call) : op.template Run<float>(call))) {
      throw std::bad_alloc();
    }
  });
}

using Specs = std::initializer_list<const char*>;

template <typename Op>
void Register(const char* name, Specs inputs, Specs outputs, Specs attributes) {
  TF_OpDefinitionBuilder* definition = tf.NewOpDefinitionBuilder(name);
  for (const char* spec : inputs) tf.OpDefinitionBuilderAddInput(definition, spec);
  for (const char* spec : outputs) tf.OpDefinitionBuilderAddOutput(definition, spec);
  for (const char* spec : Specs{"T: {float, double}", "cell: int", "states: int >= 1"}) {
    tf.OpDefinitionBuilderAddAttr(definition, spec);
  }
  for (const char* spec : attributes) tf.OpDefinitionBuilderAddAttr(definition, spec);
  tf.OpDefinitionBuilderSetShapeInferenceFunction(definition,
                                                  tf.ShapeInferenceContextSetUnknownShape);
  const Status status = NewStatus();
  tf.RegisterOpDefinition(definition, status.get());
  Check(status);
  const auto destroy = [](void* op) { delete static_cast<Op*>(op); };
  tf.RegisterKernelBuilder(name, tf.NewKernelBuilder(name, "CPU", Create<Op>, Compute<Op>, destroy),
                           status.get());
  Check(status);
}

void RegisterBoth() {
  Register<ForwardOp>(
      "TfsafeopsRecurrenceV1",
      {"inputs: T", "recurrent_kernel: T", "recurrent_masks: T", "present: bool", "kernel: T",
       "bias: T", "recurrent_bias: T", "input_masks: T", "first: states * T"},
      {"last: states * T", "sequence: sequences * T", "record: records * T"},
      {"activation: int", "gate: int", "sequences: int >= 0", "records: int >= 0"});
  Register<BackwardOp>("TfsafeopsRecurrenceGradV1",
                       {"record: slopes * T", "recurrent_kernel: T", "recurrent_masks: T",
                        "present: bool", "of_sequence: T", "of_last: states * T"},
                       {"of_first: states * T", "of_sums: blocks * T"},
                       {"slopes: int >= 1", "blocks: int >= 1"});
}

}  // namespace

#define TFSAFEOPS_EXPORT extern "C" __attribute__((visibility("default")))

// Registers the ops with the TensorFlow in `library`, once. Returns what went wrong, or "".
TFSAFEOPS_EXPORT const char* tfsafeops_register(void* library, int allocating_sets_output) {
  static const std::string outcome = [&]() -> std::string {
    if (const char* missing = tf.Find(library)) return std::string("TensorFlow lacks ") + missing;
    tf.allocating_sets_output = allocating_sets_output;
    try {
      RegisterBoth();
    } catch (const Failure& failure) {
      return failure.message;
    }
    return "";
  }();
  return outcome.c_str();
}

// Uses the CPU's instruction set of that rank, where 0 is the fastest and the default. Returns its
// name, or null if there is none.
TFSAFEOPS_EXPORT const char* tfsafeops_choose(unsigned rank) {
  const auto sets = SupportedInstructionSets();
  return rank < sets.size() ? (chosen = sets[rank])->name : nullptr;
}

}  // namespace tfsafeops
