// TensorFlow as the compiled kernel sees it. The functions are looked up in the running process,
// so building needs no TensorFlow, and one binary serves every version.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <functional>

struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;

namespace tfsafeops {

enum DataType { kFloat = 1, kDouble = 2, kInt32 = 3, kInt64 = 9, kBool = 10 };
enum StatusCode { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };

// The C API has no way to the session's threads. These are the first virtual function of
// Eigen::ThreadPoolInterface and the first members of Eigen::ThreadPoolDevice, from TensorFlow 1.15
// to 2.22.
struct ThreadPool {
  virtual void Schedule(std::function<void()> task) = 0;
};
struct ThreadPoolDevice {
  ThreadPool* pool;
  int threads;
};

#define TFSAFEOPS_C_API(F)                                                                         \
  F(NewStatus, TF_Status*)                                                                         \
  F(DeleteStatus, void, TF_Status*)                                                                \
  F(SetStatus, void, TF_Status*, StatusCode, const char*)                                          \
  F(GetCode, StatusCode, const TF_Status*)                                                         \
  F(Message, const char*, const TF_Status*)                                                        \
  F(NewOpDefinitionBuilder, TF_OpDefinitionBuilder*, const char*)                                  \
  F(OpDefinitionBuilderAddAttr, void, TF_OpDefinitionBuilder*, const char*)                        \
  F(OpDefinitionBuilderAddInput, void, TF_OpDefinitionBuilder*, const char*)                       \
  F(OpDefinitionBuilderAddOutput, void, TF_OpDefinitionBuilder*, const char*)                      \
  F(OpDefinitionBuilderSetIsStateful, void, TF_OpDefinitionBuilder*, bool)                         \
  F(OpDefinitionBuilderSetShapeInferenceFunction, void, TF_OpDefinitionBuilder*,                   \
    void (*)(TF_ShapeInferenceContext*, TF_Status*))                                               \
  F(ShapeInferenceContextSetUnknownShape, void, TF_ShapeInferenceContext*, TF_Status*)             \
  F(RegisterOpDefinition, void, TF_OpDefinitionBuilder*, TF_Status*)                               \
  F(NewKernelBuilder, TF_KernelBuilder*, const char*, const char*,                                 \
    void* (*)(TF_OpKernelConstruction*), void (*)(void*, TF_OpKernelContext*), void (*)(void*))    \
  F(RegisterKernelBuilder, void, const char*, TF_KernelBuilder*, TF_Status*)                       \
  F(OpKernelConstruction_GetAttrInt32, void, TF_OpKernelConstruction*, const char*, std::int32_t*, \
    TF_Status*)                                                                                    \
  F(OpKernelConstruction_Failure, void, TF_OpKernelConstruction*, TF_Status*)                      \
  F(OpKernelContext_Failure, void, TF_OpKernelContext*, TF_Status*)                                \
  F(NumInputs, int, TF_OpKernelContext*)                                                           \
  F(NumOutputs, int, TF_OpKernelContext*)                                                          \
  F(GetInput, void, TF_OpKernelContext*, int, TF_Tensor**, TF_Status*)                             \
  /* TensorFlow 1.15 has no last argument, and does not look at it. */                             \
  F(AllocateOutput, TF_Tensor*, TF_OpKernelContext*, int, DataType, const std::int64_t*, int,      \
    std::size_t, TF_Status*)                                                                       \
  F(SetOutput, void, TF_OpKernelContext*, int, const TF_Tensor*, TF_Status*)                       \
  F(DeleteTensor, void, TF_Tensor*)                                                                \
  F(TensorType, DataType, const TF_Tensor*)                                                        \
  F(NumDims, int, const TF_Tensor*)                                                                \
  F(Dim, std::int64_t, const TF_Tensor*, int)                                                      \
  F(TensorData, void*, const TF_Tensor*)

struct TensorFlow {
#define TFSAFEOPS_DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
  TFSAFEOPS_C_API(TFSAFEOPS_DECLARE)
  // OpKernelContext::eigen_device<ThreadPoolDevice>. Null in a build that does not export it.
  const ThreadPoolDevice* (*CpuDevice)(TF_OpKernelContext*);
  bool allocating_sets_output;

  // Returns the name of a function that `library` lacks, or null.
  const char* Find(void* library) {
#define TFSAFEOPS_FIND(name, ...) \
  if (!(name = reinterpret_cast<decltype(name)>(dlsym(library, "TF_" #name)))) return "TF_" #name;
    TFSAFEOPS_C_API(TFSAFEOPS_FIND)
    CpuDevice = reinterpret_cast<decltype(CpuDevice)>(
        dlsym(library,
              "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen16ThreadPoolDeviceEEERKT_v"));
    return nullptr;
  }
};

}  // namespace tfsafeops
