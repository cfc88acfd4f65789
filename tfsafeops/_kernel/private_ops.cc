// The two ops of a private step. No exported graph holds them.
#include <cstring>

#include "op.h"

namespace tfsafeops {
namespace {

class NoiseOp {
 public:
  static const char* Subject() { return "The noise"; }

  explicit NoiseOp(TF_OpKernelConstruction* construction)
      : stream_(Attribute(construction, "stream", INT32_MAX)),
        rare_bits_(Attribute(construction, "rare_bits", 31)) {
    Require(rare_bits_ > 0, "The attribute rare_bits is out of range.");
  }

  void Run(Call& call) const {
    Noise noise{{}, std::uint32_t(stream_), rare_bits_};
    noise.sums = call.Input<float>("sums", {kAnySize});
    noise.size = call.Size(0);
    std::memcpy(noise.key, call.Input<std::int64_t>("a key", {3}), sizeof noise.key);
    noise.deviation = *call.Input<double>("a deviation", {});
    noise.factor = *call.Input<double>("a factor", {});
    noise.noised = call.Output<float>({noise.size});
    call.RequireNoMore();
    Chosen().load()->add_noise(noise, call.threads());
  }

 private:
  const int stream_, rare_bits_;
};

const Registration<NoiseOp> kNoise({
    "TfsafeopsNoiseV1",
    {"sums: T", "key: int64", "deviation: double", "factor: double"},
    {"noised: T"},
    {"T: {float}", "stream: int", "rare_bits: int"},
});

struct GramsOp {
  static const char* Subject() { return "The norm"; }

  explicit GramsOp(TF_OpKernelConstruction*) {}

  void Run(Call& call) const {
    Grams grams{};
    Shape shape{kAnySize, kAnySize, kAnySize};
    for (int side = 0; side < 2; ++side) {
      grams.factors[side] = call.Input<float>("a factor", shape);
      shape = {call.Size(0), call.Size(1), kAnySize};
      grams.widths[side] = call.Size(2);
    }
    grams.examples = shape[0], grams.terms = shape[1];
    grams.products = call.Output<float>({grams.examples, grams.terms});
    for (float*& each : grams.diagonals) each = call.Output<float>({grams.examples, grams.terms});
    call.RequireNoMore();
    Chosen().load()->multiply_grams(grams, call.threads());
  }
};

const Registration<GramsOp> kGrams({
    "TfsafeopsGramsV1",
    {"left: T", "right: T"},
    {"products: T", "left_diagonal: T", "right_diagonal: T"},
    {"T: {float}"},
});

}  // namespace
}  // namespace tfsafeops
