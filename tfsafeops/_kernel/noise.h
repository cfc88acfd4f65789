// Gaussian noise by the method of _privacy/gaussian.py, on the bits of the stream cipher ChaCha
// with 12 rounds. See loops.h.

using Floats = Vector<float>;
using Words = Format<float>::Bits;
typedef std::int32_t Integers __attribute__((vector_size(kVectorBytes)));

// The same for every instruction set, so that a key gives the same noise on each.
constexpr int kNoiseLanes = 16, kNoiseBlock = 16 * kNoiseLanes;
constexpr Index kBlocksInATask = 256;
constexpr float kLog2 = 0.69314718056f, kPi = 3.14159265359f;

inline Floats AsFloats(const Integers& integers) {
  Floats floats{};
  for (int lane = 0; lane < Lanes<float>(); ++lane) floats[lane] = integers[lane];
  return floats;
}

inline void Mix(Words& sum, Words& turned, const Words& term, int bits) {
  sum += term, turned ^= sum;
  turned = turned << bits | turned >> (32 - bits);
}

inline void Quarter(Words* x, int a, int b, int c, int d) {
  Mix(x[a], x[d], x[b], 16), Mix(x[c], x[b], x[d], 12);
  Mix(x[a], x[d], x[b], 8), Mix(x[c], x[b], x[d], 7);
}

// One block of the cipher in each lane.
inline void Draw(const Noise& noise, std::uint64_t block, int first_lane, std::uint32_t round,
                 Words* x) {
  const std::uint32_t* k = noise.key;
  const std::uint32_t low = block, high = block >> 32;
  const std::uint32_t state[16] = {
      0x61707865, 0x3320646e, 0x79622d32, 0x6b206574,  // the cipher's constants
      k[0], k[1], k[2], k[3], k[4], k[5], noise.stream, round, low, high,
  };
  Words first[16] = {};
  for (int i = 0; i < 16; ++i) first[i] += state[i];
  const std::uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  std::memcpy(first + 14, lanes + first_lane, kVectorBytes);
  for (int i = 0; i < 16; ++i) x[i] = first[i];
  for (int pair = 0; pair < 6; ++pair) {
    Quarter(x, 0, 4, 8, 12), Quarter(x, 1, 5, 9, 13), Quarter(x, 2, 6, 10, 14);
    Quarter(x, 3, 7, 11, 15), Quarter(x, 0, 5, 10, 15), Quarter(x, 1, 6, 11, 12);
    Quarter(x, 2, 7, 8, 13), Quarter(x, 3, 4, 9, 14);
  }
  for (int i = 0; i < 16; ++i) x[i] += first[i];
}

// -log(u) for a uniform u = 2^n * m. With m near 1, log(m) is a short series in (m - 1) / (m + 1).
inline Floats Exponential(const Words& word) {
  const Floats u = AsFloats((Integers)(word >> 1)) + 0.5f;
  const Integers n = ((Integers)u - 0x3f3504f3) >> 23;
  const Floats m = (Floats)((Integers)u - (n << 23)), s = (m - 1) / (m + 1), t = s * s;
  const Floats series = 2 + t * (2 / 3.f + t * (2 / 5.f + t * (2 / 7.f + t * (2 / 9.f))));
  return AsFloats(31 - n) * kLog2 - s * series;
}

// By Newton's method for the inverse root, since the library's root sets errno and is not a vector.
inline Floats Root(const Floats& square) {
  const Floats x = (Floats)((Words)square & 0x7fffffff) + 1e-30f;
  Floats inverse = (Floats)(0x5f3759df - ((Integers)x >> 1));
  for (int step = 0; step < 3; ++step) inverse *= 1.5f - 0.5f * x * inverse * inverse;
  return x * inverse;
}

// The top bit chooses a half of the circle, and the others an angle within it.
inline void Turn(const Words& word, const Floats& radius, Floats* pair) {
  const Floats a = AsFloats((Integers)(word << 1 | 1)) * (kPi / 4294967296.f);
  const Floats t = a * a, signed_radius = (Floats)((Words)radius ^ (word & 0x80000000));
  Floats cosine = Floats{} + 1, sine = cosine;
  for (int n = 12; n; n -= 2) {
    cosine = 1 - cosine * t * (1.f / (n * (n - 1))), sine = 1 - sine * t * (1.f / (n * (n + 1)));
  }
  pair[0] = signed_radius * cosine, pair[1] = signed_radius * sine * a;
}

inline bool AnyAbove(const Floats* drawn, float point) {
  Integers above{};
  for (int i = 0; i < 8; ++i) above |= drawn[i] > point;
  int any = 0;
  for (int lane = 0; lane < Lanes<float>(); ++lane) any |= above[lane];
  return any;
}

// Writes 16 vectors, each `kNoiseLanes` numbers after the one before it.
__attribute__((flatten)) inline void DrawNoise(const Noise& noise, Index block, int first_lane, float* values) {
  const float rare = noise.rare_bits * kLog2;
  Words words[16], again[16];
  Floats drawn[8], pair[2];
  Draw(noise, block, first_lane, 0, words);
  for (int i = 0; i < 8; ++i) drawn[i] = Exponential(words[i]);
  for (int round = 1; AnyAbove(drawn, round * rare); ++round) {
    Draw(noise, block, first_lane, round, again);
    const float point = round * rare;
    for (int i = 0; i < 8; ++i) {
      drawn[i] = drawn[i] > point ? point + Exponential(again[i]) : drawn[i];
    }
  }
  for (int i = 0; i < 8; ++i) {
    Turn(words[8 + i], Root(2 * drawn[i]) * noise.deviation, pair);
    for (int k = 0; k < 2; ++k) Store(values + (2 * i + k) * kNoiseLanes, pair + k, Lanes<float>());
  }
}

inline void AddNoise(const Noise& noise, const Threads& threads) {
  const Index blocks = Ceiling(noise.size, kNoiseBlock);
  threads.run(Ceiling(blocks, kBlocksInATask), [&](Index task) {
    const Index end = std::min(blocks, (task + 1) * kBlocksInATask);
    for (Index block = task * kBlocksInATask; block < end; ++block) {
      float values[kNoiseBlock];
      for (int lane = 0; lane < kNoiseLanes; lane += Lanes<float>()) {
        DrawNoise(noise, block, lane, values + lane);
      }
      const Index first = block * kNoiseBlock;
      const Index count = std::min<Index>(kNoiseBlock, noise.size - first);
      const float* __restrict sums = noise.sums + first;
      float* __restrict noised = noise.noised + first;
      for (Index i = 0; i < count; ++i) noised[i] = (sums[i] + values[i]) * noise.factor;
    }
  });
}
