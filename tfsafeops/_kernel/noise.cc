// (A sum + Gaussian noise) * a factor, in one pass. The method is that of _privacy/gaussian.py, on
// the bits of the stream cipher ChaCha with 12 rounds.
#include "op.h"
#include "standard.h"

// No vector is passed to a function that is not inlined.
#pragma GCC diagnostic ignored "-Wpsabi"
#define INLINE inline __attribute__((always_inline))

namespace tfsafeops {
namespace {

typedef std::uint32_t Words __attribute__((vector_size(32)));
typedef std::int32_t Integers __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(32)));
constexpr int kLanes = 8, kBlock = 16 * kLanes;
constexpr Index kBlocksInATask = 512;
constexpr float kLog2 = 0.69314718056f, kPi = 3.14159265359f;

struct Noise {
  std::uint32_t key[6], stream;
  int rare_bits;
  float deviation, factor;
  const float* sums;
  float* noised;
  Index size;
};

INLINE Floats AsFloats(const Integers& integers) {
  Floats floats{};
  for (int lane = 0; lane < kLanes; ++lane) floats[lane] = integers[lane];
  return floats;
}

INLINE void Mix(Words& sum, Words& turned, const Words& term, int bits) {
  sum += term, turned ^= sum;
  turned = turned << bits | turned >> (32 - bits);
}

INLINE void Quarter(Words* x, int a, int b, int c, int d) {
  Mix(x[a], x[d], x[b], 16), Mix(x[c], x[b], x[d], 12);
  Mix(x[a], x[d], x[b], 8), Mix(x[c], x[b], x[d], 7);
}

// One block of the cipher in each lane.
INLINE void Draw(const Noise& noise, std::uint64_t block, std::uint32_t round, Words* x) {
  const std::uint32_t* k = noise.key;
  const std::uint32_t low = block, high = block >> 32;
  const std::uint32_t state[16] = {
      0x61707865, 0x3320646e, 0x79622d32, 0x6b206574,  // the cipher's constants
      k[0], k[1], k[2], k[3], k[4], k[5], noise.stream, round, low, high,
  };
  Words first[16] = {};
  for (int i = 0; i < 16; ++i) first[i] += state[i];
  first[14] = Words{0, 1, 2, 3, 4, 5, 6, 7};
  for (int i = 0; i < 16; ++i) x[i] = first[i];
  for (int pair = 0; pair < 6; ++pair) {
    Quarter(x, 0, 4, 8, 12), Quarter(x, 1, 5, 9, 13), Quarter(x, 2, 6, 10, 14);
    Quarter(x, 3, 7, 11, 15), Quarter(x, 0, 5, 10, 15), Quarter(x, 1, 6, 11, 12);
    Quarter(x, 2, 7, 8, 13), Quarter(x, 3, 4, 9, 14);
  }
  for (int i = 0; i < 16; ++i) x[i] += first[i];
}

// -log(u) for a uniform u = 2^n * m. With m near 1, log(m) is a short series in (m - 1) / (m + 1).
INLINE Floats Exponential(const Words& word) {
  const Floats u = AsFloats((Integers)(word >> 1)) + 0.5f;
  const Integers n = ((Integers)u - 0x3f3504f3) >> 23;
  const Floats m = (Floats)((Integers)u - (n << 23)), s = (m - 1) / (m + 1), t = s * s;
  const Floats series = 2 + t * (2 / 3.f + t * (2 / 5.f + t * (2 / 7.f + t * (2 / 9.f))));
  return AsFloats(31 - n) * kLog2 - s * series;
}

// By Newton's method for the inverse root, since the library's root sets errno and is not a vector.
INLINE Floats Root(const Floats& square) {
  const Floats x = (Floats)((Words)square & 0x7fffffff) + 1e-30f;
  Floats inverse = (Floats)(0x5f3759df - ((Integers)x >> 1));
  for (int step = 0; step < 3; ++step) inverse *= 1.5f - 0.5f * x * inverse * inverse;
  return x * inverse;
}

// The top bit chooses a half of the circle, and the others an angle within it.
INLINE void Turn(const Words& word, const Floats& radius, Floats* pair) {
  const Floats a = AsFloats((Integers)(word << 1 | 1)) * (kPi / 4294967296.f);
  const Floats t = a * a, signed_radius = (Floats)((Words)radius ^ (word & 0x80000000));
  Floats cosine = Floats{} + 1, sine = cosine;
  for (int n = 12; n; n -= 2) {
    cosine = 1 - cosine * t * (1.f / (n * (n - 1))), sine = 1 - sine * t * (1.f / (n * (n + 1)));
  }
  pair[0] = signed_radius * cosine, pair[1] = signed_radius * sine * a;
}

INLINE bool AnyAbove(const Floats* drawn, float point) {
  Integers above{};
  for (int i = 0; i < 8; ++i) above |= drawn[i] > point;
  int any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= above[lane];
  return any;
}

INLINE void AddNoise(const Noise& noise, Index task) {
  const float rare = noise.rare_bits * kLog2;
  for (Index block = task * kBlocksInATask; block < (task + 1) * kBlocksInATask; ++block) {
    const Index first = block * kBlock, count = std::min<Index>(kBlock, noise.size - first);
    if (count <= 0) return;
    Words words[16], again[16];
    Floats drawn[8], values[16];
    Draw(noise, block, 0, words);
    for (int i = 0; i < 8; ++i) drawn[i] = Exponential(words[i]);
    for (int round = 1; AnyAbove(drawn, round * rare); ++round) {
      Draw(noise, block, round, again);
      const float point = round * rare;
      for (int i = 0; i < 8; ++i) {
        drawn[i] = drawn[i] > point ? point + Exponential(again[i]) : drawn[i];
      }
    }
    for (int i = 0; i < 8; ++i) {
      Turn(words[8 + i], Root(2 * drawn[i]) * noise.deviation, values + 2 * i);
    }
    const float* __restrict sums = noise.sums + first;
    const float* __restrict terms = reinterpret_cast<const float*>(values);
    float* __restrict noised = noise.noised + first;
    for (Index i = 0; i < count; ++i) noised[i] = (sums[i] + terms[i]) * noise.factor;
  }
}

void AddNoiseOnAnyCpu(const Noise& noise, Index task) { AddNoise(noise, task); }

#ifdef __x86_64__
__attribute__((target("avx2,fma"))) void AddNoiseWithAvx2(const Noise& noise, Index task) {
  AddNoise(noise, task);
}
const auto kAddWideNoise = AddNoiseWithAvx2;
#else
const auto kAddWideNoise = AddNoiseOnAnyCpu;
#endif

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
    const auto add = Chosen().load() == &kBaseline ? AddNoiseOnAnyCpu : kAddWideNoise;
    const Index tasks = noise.size / (kBlock * kBlocksInATask) + 1;
    call.threads().run(tasks, [&](Index task) { add(noise, task); });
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

}  // namespace
}  // namespace tfsafeops
