// One run of an op: its checked inputs, its outputs and its threads.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "../_tf/native_api.h"
#include "allocation.h"
#include "problem.h"

namespace tfsafeops {

extern TensorFlow tf;

using Shape = std::vector<Index>;
using Status = std::unique_ptr<TF_Status, void (*)(TF_Status*)>;
constexpr Index kAnySize = -1;

inline Status NewStatus() { return {tf.NewStatus(), tf.DeleteStatus}; }

struct Failure {
  StatusCode code;
  std::string message;
};

inline void Check(const Status& status) {
  if (tf.GetCode(status.get()) != kOk)
    throw Failure{tf.GetCode(status.get()), tf.Message(status.get())};
}

inline void Require(bool condition, const char* message) {
  if (!condition) throw Failure{kInvalidArgument, message};
}

inline std::string Text(const Shape& shape) {
  std::string text;
  for (Index size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "?" : std::to_string(size));
  }
  return "[" + text + "]";
}

// Tasks that threads take in turn. The caller takes them too, so it never waits for a busy pool,
// and a thread that starts too late finds none left.
class Tasks {
 public:
  Tasks(Index count, const std::function<void(Index)>& task) : count_(count), task_(task) {}

  void Take() {
    for (Index index; (index = next_++) < count_;) {
      task_(index);
      pthread_mutex_lock(&mutex_);
      if (++done_ == count_) pthread_cond_signal(&finished_);
      pthread_mutex_unlock(&mutex_);
    }
  }

  void Wait() {
    pthread_mutex_lock(&mutex_);
    while (done_ < count_) pthread_cond_wait(&finished_, &mutex_);
    pthread_mutex_unlock(&mutex_);
  }

 private:
  const Index count_;
  const std::function<void(Index)>& task_;
  std::atomic<Index> next_{0};
  Index done_ = 0;
  // std::condition_variable would need as new a libstdc++ as the compiler's, which conda's is not.
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t finished_ = PTHREAD_COND_INITIALIZER;
};

// Inputs are taken, and outputs given, in their order. Whatever is wrong throws a Failure.
class Call {
 public:
  Call(TF_OpKernelContext* context, const char* subject) : context_(context), subject_(subject) {
    for (int index = 0; index < tf.NumInputs(context); ++index) {
      TF_Tensor* tensor = nullptr;
      tf.GetInput(context, index, &tensor, status_.get());
      Check(status_);
      Tensor owned(tensor, tf.DeleteTensor);
      inputs_.push_back(std::move(owned));
    }
  }

  DataType NextType() const { return tf.TensorType(Next()); }

  // Of the input that was taken last.
  Index Size(int axis) const { return tf.Dim(inputs_[taken_ - 1].get(), axis); }

  template <typename T>
  const T* Input(const char* name, const Shape& wanted) {
    Require(NextType() == TypeOf(T{}), "An input has the wrong type.");
    const Shape shape = NextShape();
    const auto fits = [](Index size, Index want) { return want == kAnySize || size == want; };
    if (!std::equal(shape.begin(), shape.end(), wanted.begin(), wanted.end(), fits)) {
      throw Failure{kInvalidArgument, std::string(subject_) + " got " + name + " of the shape " +
                                          Text(shape) + ", where it needs " + Text(wanted) + "."};
    }
    return static_cast<const T*>(tf.TensorData(inputs_[taken_++].get()));
  }

  // An empty vector stands for an input that is absent.
  bool SkipAbsent() {
    const bool absent = NextShape() == Shape{0};
    taken_ += absent;
    return absent;
  }

  template <typename T>
  const T* Optional(const char* name, const Shape& wanted) {
    return SkipAbsent() ? nullptr : Input<T>(name, wanted);
  }

  template <typename T>
  T* Output(const Shape& shape) {
    const int index = outputs_.size();
    Require(index < tf.NumOutputs(context_), "The op has too few outputs.");
    // An empty input can have any sizes, and TensorFlow aborts if their product overflows.
    Index bound = sizeof(T), bytes = sizeof(T);
    for (Index size : shape) {
      if (__builtin_mul_overflow(bound, std::max<Index>(size, 1), &bound)) throw std::bad_alloc();
      bytes *= size;
    }
    Tensor tensor(tf.AllocateOutput(context_, index, TypeOf(T{}), shape.data(), shape.size(), bytes,
                                    status_.get()),
                  tf.DeleteTensor);
    Check(status_);
    if (!tensor || (bytes && !tf.TensorData(tensor.get()))) throw std::bad_alloc();
    if (!tf.allocating_sets_output) tf.SetOutput(context_, index, tensor.get(), status_.get());
    Check(status_);
    outputs_.push_back(std::move(tensor));
    void* data = tf.TensorData(outputs_.back().get());
    PreferLargePages(data, bytes);
    return static_cast<T*>(data);
  }

  void RequireNoMore() const {
    Require(taken_ == inputs_.size() && int(outputs_.size()) == tf.NumOutputs(context_),
            "The op has too many inputs or outputs.");
  }

  // The session's, for the work within one op.
  Threads threads() const {
    const ThreadPoolDevice* device = tf.CpuDevice ? tf.CpuDevice(context_) : nullptr;
    const int threads = device ? std::max(device->threads, 1) : 1;
    return {threads, [device, threads](Index count, const std::function<void(Index)>& task) {
              const auto tasks = std::make_shared<Tasks>(count, task);
              try {
                for (Index other = 1; other < std::min<Index>(threads, count); ++other) {
                  device->pool->Schedule([tasks] { tasks->Take(); });
                }
              } catch (const std::bad_alloc&) {  // those that did start must be waited for
              }
              tasks->Take();
              tasks->Wait();
            }};
  }

 private:
  using Tensor = std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)>;

  static DataType TypeOf(float) { return kFloat; }
  static DataType TypeOf(double) { return kDouble; }
  static DataType TypeOf(std::int32_t) { return kInt32; }
  static DataType TypeOf(std::int64_t) { return kInt64; }
  static DataType TypeOf(std::uint8_t) { return kBool; }

  const TF_Tensor* Next() const {
    Require(taken_ < inputs_.size(), "The op has too few inputs.");
    return inputs_[taken_].get();
  }

  Shape NextShape() const {
    Shape shape(tf.NumDims(Next()));
    for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = tf.Dim(Next(), axis);
    return shape;
  }

  TF_OpKernelContext* const context_;
  const char* const subject_;
  const Status status_ = NewStatus();
  std::vector<Tensor> inputs_, outputs_;
  std::size_t taken_ = 0;
};

}  // namespace tfsafeops
