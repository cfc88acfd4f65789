// What library.py calls.
#include "op.h"

namespace tfsafeops {

TensorFlow tf;

std::vector<OpEntry>& AllOps() {
  static std::vector<OpEntry> all;
  return all;
}

namespace {

void Register(const OpEntry& op) {
  const OpDefinition& specs = op.definition;
  TF_OpDefinitionBuilder* builder = tf.NewOpDefinitionBuilder(specs.name);
  for (const char* spec : specs.inputs) tf.OpDefinitionBuilderAddInput(builder, spec);
  for (const char* spec : specs.outputs) tf.OpDefinitionBuilderAddOutput(builder, spec);
  for (const char* spec : specs.attributes) tf.OpDefinitionBuilderAddAttr(builder, spec);
  if (specs.is_stateful) tf.OpDefinitionBuilderSetIsStateful(builder, true);  // it ignores a false
  tf.OpDefinitionBuilderSetShapeInferenceFunction(builder, tf.ShapeInferenceContextSetUnknownShape);
  const Status status = NewStatus();
  tf.RegisterOpDefinition(builder, status.get());
  Check(status);
  auto* kernel = tf.NewKernelBuilder(specs.name, "CPU", op.create, op.compute, op.destroy);
  tf.RegisterKernelBuilder(specs.name, kernel, status.get());
  Check(status);
}

}  // namespace

#define TFSAFEOPS_EXPORT extern "C" __attribute__((visibility("default")))

TFSAFEOPS_EXPORT const char* tfsafeops_standard_library() {
#ifdef _LIBCPP_VERSION
  return "libc++";
#else
  return "libstdc++";
#endif
}

// Registers the ops with the TensorFlow in `library`, once. Returns what went wrong, or "".
TFSAFEOPS_EXPORT const char* tfsafeops_register(void* library, int allocating_sets_output) {
  static const std::string outcome = [&]() -> std::string {
    if (const char* missing = tf.Find(library)) return std::string("TensorFlow lacks ") + missing;
    tf.allocating_sets_output = allocating_sets_output;
    try {
      for (const OpEntry& op : AllOps()) Register(op);
    } catch (const Failure& failure) {
      return failure.message;
    }
    return "";
  }();
  return outcome.c_str();
}

// Each of the next three returns a name, or null past the last.
TFSAFEOPS_EXPORT const char* tfsafeops_op(unsigned index) {
  return index < AllOps().size() ? AllOps()[index].definition.name : nullptr;
}

// Uses the trusted instruction set of that rank, where 0 is the fastest and the default.
TFSAFEOPS_EXPORT const char* tfsafeops_choose(unsigned rank) {
  const auto& sets = Checked().trusted;
  return rank < sets.size() ? (Chosen() = sets[rank])->name : nullptr;
}

TFSAFEOPS_EXPORT const char* tfsafeops_distrusted(unsigned index) {
  const auto& sets = Checked().distrusted;
  return index < sets.size() ? sets[index]->name : nullptr;
}

}  // namespace tfsafeops
