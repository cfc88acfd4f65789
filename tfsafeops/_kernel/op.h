// How a file adds an op: it defines a `const Registration<Op>`, where Op has
//
//   static const char* Subject();           // starts its messages, as "The layer" does
//   explicit Op(TF_OpKernelConstruction*);  // reads its attributes
//   void Run(Call&) const;                  // on any number of threads at once
//
// The last two may throw a Failure or a std::bad_alloc. Python sets the outputs' static shapes.
#pragma once

#include "call.h"

namespace tfsafeops {

struct OpDefinition {
  const char* name;
  std::vector<const char*> inputs, outputs, attributes;
  bool is_stateful = false;
};

struct OpEntry {
  OpDefinition definition;
  void* (*create)(TF_OpKernelConstruction*);
  void (*compute)(void*, TF_OpKernelContext*);
  void (*destroy)(void*);
};

std::vector<OpEntry>& AllOps();

// An attribute that must be from 0 to `end - 1`.
inline int Attribute(TF_OpKernelConstruction* construction, const char* name, int end) {
  const Status status = NewStatus();
  std::int32_t value = 0;
  tf.OpKernelConstruction_GetAttrInt32(construction, name, &value, status.get());
  Check(status);
  if (value < 0 || value >= end) {
    throw Failure{kInvalidArgument, std::string("The attribute ") + name + " is out of range."};
  }
  return value;
}

template <typename Op>
class Registration {
 public:
  explicit Registration(OpDefinition definition) {
    const auto destroy = [](void* op) { delete static_cast<Op*>(op); };
    AllOps().push_back({definition, Create, Compute, destroy});
  }

 private:
  static void* Create(TF_OpKernelConstruction* construction) {
    Op* op = nullptr;
    Reporting(tf.OpKernelConstruction_Failure, construction, [&] { op = new Op(construction); });
    return op;
  }

  static void Compute(void* op, TF_OpKernelContext* context) {
    Reporting(tf.OpKernelContext_Failure, context, [&] {
      Call call(context, Op::Subject());
      static_cast<const Op*>(op)->Run(call);
    });
  }

  // No exception may reach TensorFlow.
  template <typename Work, typename Context>
  static void Reporting(void (*fail)(Context*, TF_Status*), Context* context, Work work) {
    const Status status = NewStatus();
    try {
      return work();
    } catch (const Failure& failure) {
      tf.SetStatus(status.get(), failure.code, failure.message.c_str());
    } catch (const std::bad_alloc&) {
      tf.SetStatus(status.get(), kResourceExhausted, "The compiled kernel ran out of memory.");
    }
    fail(context, status.get());
  }
};

}  // namespace tfsafeops
