// Vectors of kVectorBytes, and the activations on them. See loops.h.

template <typename T>
struct Format;

template <>
struct Format<float> {
  typedef float Vector __attribute__((vector_size(kVectorBytes)));
  typedef std::uint32_t Bits __attribute__((vector_size(kVectorBytes)));
  static constexpr int kMantissa = 23, kBias = 127, kTerms = 7, kLargestPower = 87;
};

template <>
struct Format<double> {
  typedef double Vector __attribute__((vector_size(kVectorBytes)));
  typedef std::uint64_t Bits __attribute__((vector_size(kVectorBytes)));
  static constexpr int kMantissa = 52, kBias = 1023, kTerms = 13, kLargestPower = 708;
};

template <typename T>
using Vector = typename Format<T>::Vector;

template <typename T>
constexpr Index Lanes() {
  return kVectorBytes / sizeof(T);
}

constexpr Index Ceiling(Index total, Index part) { return (total + part - 1) / part; }

// How many vectors hold `size` numbers.
template <typename T>
constexpr Index Width(Index size) {
  return Ceiling(size, Lanes<T>());
}

// Fills up the last vector with zeros.
template <typename T>
inline void Load(Vector<T>* to, const T* from, Index size) {
  if (size % Lanes<T>()) to[size / Lanes<T>()] = Vector<T>{};
  if (size) std::memcpy(to, from, size * sizeof(T));
}

template <typename T>
inline void Store(T* to, const Vector<T>* from, Index size) {
  std::memcpy(to, from, size * sizeof(T));
}

// A NaN stays one.
template <typename T>
inline Vector<T> Clamped(Vector<T> x, T low, T high) {
  const Vector<T> zero{};
  x = x < low ? zero + low : x;
  return x > high ? zero + high : x;
}

constexpr double InverseFactorial(int n) { return n ? InverseFactorial(n - 1) / n : 1; }

// The terms of the series of (exp(r) - 1) / r from the given one on.
template <typename T, int kTerm>
inline Vector<T> Series(Vector<T> r) {
  constexpr T factor = InverseFactorial(kTerm);
  constexpr bool is_last = kTerm == Format<T>::kTerms;
  return is_last ? Vector<T>{} + factor : Series<T, kTerm + !is_last>(r) * r + factor;
}

// exp(x) - 1, which stays exact near zero. With x = n * log(2) + r, only r needs a series.
template <typename T>
inline Vector<T> ExpMinusOne(Vector<T> x) {
  using Bits = typename Format<T>::Bits;
  constexpr int mantissa = Format<T>::kMantissa;
  // Adding this rounds to a whole number, and leaves the exponent of 2^n in the lowest bits.
  constexpr T rounder = T(std::int64_t{3} << (mantissa - 1)) + Format<T>::kBias;
  // In two parts, so that n times the first is exact.
  constexpr T log_2_head = 0.693145751953125, log_2_tail = 1.42860682030941723212e-6;
  x = Clamped<T>(x, -Format<T>::kLargestPower, Format<T>::kLargestPower);
  const Vector<T> rounded = x * T(1.44269504088896340736) + rounder, n = rounded - rounder;
  const Vector<T> r = x - n * log_2_head - n * log_2_tail;
  const Vector<T> power = (Vector<T>)((Bits)rounded << mantissa);
  return power * r * Series<T, 1>(r) + (power - T(1));
}

// Replaces each of `sums` by its activation, and gives the slope there, at corners as Keras does.
template <typename T>
void Activate(Activation activation, Vector<T>* sums, Vector<T>* slopes, Index count) {
  const Vector<T> zero{};
  if (activation == kTanh) {
    for (Index i = 0; i < count; ++i) {
      const Vector<T> e = ExpMinusOne<T>(sums[i] + sums[i]), y = e / (e + T(2));
      sums[i] = y, slopes[i] = T(1) - y * y;
    }
  } else if (activation == kSigmoid) {
    for (Index i = 0; i < count; ++i) {
      const Vector<T> y = T(1) / (ExpMinusOne<T>(-sums[i]) + T(2));
      sums[i] = y, slopes[i] = y * (T(1) - y);
    }
  } else if (activation == kKeras2HardSigmoid) {
    for (Index i = 0; i < count; ++i) {
      slopes[i] = ((sums[i] >= T(-2.5)) & (sums[i] <= T(2.5))) ? zero + T(0.2) : zero;
      sums[i] = Clamped<T>(sums[i] * T(0.2) + T(0.5), 0, 1);
    }
  } else if (activation == kKeras3HardSigmoid) {
    for (Index i = 0; i < count; ++i) {
      slopes[i] = ((sums[i] > T(-3)) & (sums[i] < T(3))) ? zero + T(1) / 6 : zero;
      sums[i] = Clamped<T>(sums[i] + T(3), 0, 6) / T(6);
    }
  } else {
    for (Index i = 0; i < count; ++i) {
      slopes[i] = sums[i] > T(0) ? zero + T(1) : zero;
      sums[i] = sums[i] < T(0) ? zero : sums[i];
    }
  }
}
