// Scalar functions that generated kernels call. GROUP_SIZE threads solve one problem.

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To cast_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

// Unlike fmax and fmin, these propagate NaN.
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class To, class From> INLINE To convert_saturating(From value, To low, To high) {
  return value != value ? 0 : value <= (From)low ? low : value >= (From)high ? high : (To)value;
}

// An integer whose order is the total order of IEEE 754.
INLINE int get_order_key(float value) {
  int bits = cast_bits<int>(value);
  return bits < 0 ? bits ^ 0x7fffffff : bits;
}
INLINE long long get_order_key(double value) {
  long long bits = cast_bits<long long>(value);
  return bits < 0 ? bits ^ 0x7fffffffffffffffLL : bits;
}

// Integer operations, with XLA's results where C leaves them undefined.
template <class T> INLINE unsigned long long extend_with_zeros(T value) {
  return (unsigned long long)value & ~0ULL >> (64 - 8 * sizeof(T));
}
template <class T> INLINE bool is_minus_one(T value) { return value < 0 && value == (T)-1; }
template <class T> INLINE T divide_integers(T a, T b) {
  return b == 0 ? (T)-1 : is_minus_one(b) ? (T)(0 - extend_with_zeros(a)) : (T)(a / b);
}
template <class T> INLINE T compute_remainder(T a, T b) {
  return b == 0 ? a : is_minus_one(b) ? (T)0 : (T)(a % b);
}
template <class T> INLINE T shift_left(T a, T b) {
  return extend_with_zeros(b) < 8 * sizeof(T) ? extend_with_zeros(a) << b : 0;
}
template <class T> INLINE T shift_right_logical(T a, T b) {
  return extend_with_zeros(b) < 8 * sizeof(T) ? extend_with_zeros(a) >> b : 0;
}
template <class T> INLINE T shift_right_arithmetic(T a, T b) {
  bool is_negative = extend_with_zeros(a) >> (8 * sizeof(T) - 1);
  return is_negative ? ~shift_right_logical((T)~a, b) : shift_right_logical(a, b);
}

// exp(-|x|) I_order(x) for order 0 or 1: the power series, or Hankel's asymptotic expansion.
template <class T> __device__ T compute_scaled_bessel_i(int order, T x) {
  const T size = fabs(x), epsilon = sizeof(T) == 4 ? 3e-8 : 5e-17;
  const bool is_small = size < (sizeof(T) == 4 ? 10 : 20);
  T term = is_small && order ? size / 2 : 1, sum = term;
  for (int k = 1; fabs(term) > epsilon * sum; ++k) {
    term *= is_small ? size * size / (4 * k * (k + order))
                     : ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
    sum += term;
  }
  sum *= is_small ? exp(-size) : rsqrt((T)6.283185307179586 * size);
  return order && x < 0 ? -sum : sum;
}
template <class T> INLINE T bessel_i0e(T x) { return compute_scaled_bessel_i(0, x); }
template <class T> INLINE T bessel_i1e(T x) { return compute_scaled_bessel_i(1, x); }

// The recurrence up to x >= 12 + order, then the asymptotic series in Bernoulli numbers.
// Negative x of order 0 or 1 is reflected first; higher orders recur from x > -2^16.
template <class T> __device__ T polygamma(int order, T x) {
  const T pi = 3.141592653589793, angle = pi * (x - rint(x));
  const bool is_reflected = x < 0 && order < 2;
  if (x <= 0 && angle == 0) return order % 2 ? 1 / (angle * angle) : angle / angle;
  T z = is_reflected ? 1 - x : x, factorial = 1, sum = 0;
  if (z < -65536) return (z - z) / (z - z);
  for (int k = 2; k <= order; ++k) factorial *= k;
  for (; z < 12 + order; z += 1) sum += factorial * pow(z, (T)(-order - 1));
  const T bernoulli[] = {(T)(1. / 6),  (T)(-1. / 30),     (T)(1. / 42), (T)(-1. / 30),
                         (T)(5. / 66), (T)(-691. / 2730), (T)(7. / 6)};
  const T power = factorial * pow(z, (T)-order);
  sum += (order ? power / order : -log(z)) + power / (2 * z);
  T term = power * (order + 1) / (2 * z * z);
  for (int k = 1; k <= 7; ++k) {
    sum += bernoulli[k - 1] * term;
    term *= (2 * k + order) * (2 * k + order + 1) / ((2 * k + 1) * (2 * k + 2) * z * z);
  }
  if (!is_reflected) return order % 2 ? sum : -sum;
  return order ? pi * pi / (sin(angle) * sin(angle)) - sum : -sum - pi / tan(angle);
}

template <class T> struct Complex {
  T real, imag;
  Complex() = default;
  INLINE Complex(T real, T imag = 0) : real(real), imag(imag) {}
  template <class U> INLINE Complex(Complex<U> z) : real(z.real), imag(z.imag) {}

  friend INLINE bool operator==(Complex a, Complex b) { return a.real == b.real && a.imag == b.imag; }
  friend INLINE bool operator!=(Complex a, Complex b) { return !(a == b); }
  friend INLINE Complex operator-(Complex z) { return {-z.real, -z.imag}; }
  friend INLINE Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
  friend INLINE Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imag - b.imag}; }
  friend INLINE Complex operator*(Complex a, Complex b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  // Smith's algorithm, which does not square the divisor.
  friend INLINE Complex operator/(Complex a, Complex b) {
    if (b == Complex(0)) return {a.real / b.real, a.imag / b.real};
    if (isinf(b.real) || isinf(b.imag)) return a * Complex(0);
    if (fabs(b.real) < fabs(b.imag)) a = {a.imag, -a.real}, b = {b.imag, -b.real};
    const T ratio = b.imag / b.real, divisor = b.real + b.imag * ratio;
    return {(a.real + a.imag * ratio) / divisor, (a.imag - a.real * ratio) / divisor};
  }
};
template <class T> INLINE Complex<T> make_complex(T real, T imag) { return {real, imag}; }
template <class T> INLINE T fabs(Complex<T> z) { return hypot(z.real, z.imag); }
template <class T> INLINE Complex<T> exp(Complex<T> z) {
  const T size = exp(z.real);
  return {size * cos(z.imag), z.imag == 0 ? z.imag : size * sin(z.imag)};
}
template <class T> INLINE Complex<T> expm1(Complex<T> z) {
  const T half = sin(z.imag / 2);
  return {expm1(z.real) * cos(z.imag) - 2 * half * half, exp(z).imag};
}
template <class T> INLINE Complex<T> log(Complex<T> z) { return {log(fabs(z)), atan2(z.imag, z.real)}; }
template <class T> INLINE Complex<T> log1p(Complex<T> z) {
  const Complex<T> plain = log(1 + z);
  return {fabs(z) < (T)0.5 ? log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2 : plain.real, plain.imag};
}
template <class T> INLINE Complex<T> sqrt(Complex<T> z) {
  const T major = sqrt(fabs(z) / 2 + fabs(z.real) / 2), minor = major == 0 ? 0 : fabs(z.imag) / (2 * major);
  return {z.real < 0 ? minor : major, copysign(z.real < 0 ? major : minor, z.imag)};
}
template <class T> INLINE Complex<T> rsqrt(Complex<T> z) { return 1 / sqrt(z); }
template <class T> INLINE Complex<T> pow(Complex<T> a, Complex<T> b) {
  return b == 0 ? Complex<T>(1) : a == 0 && b.real > 0 ? Complex<T>(0) : exp(b * log(a));
}
template <class T> INLINE Complex<T> sinh(Complex<T> z) {
  return {sinh(z.real) * cos(z.imag), cosh(z.real) * sin(z.imag)};
}
template <class T> INLINE Complex<T> cosh(Complex<T> z) {
  return {cosh(z.real) * cos(z.imag), sinh(z.real) * sin(z.imag)};
}
template <class T> INLINE Complex<T> tanh(Complex<T> z) {
  const T real = tanh(z.real), imag = tan(z.imag);
  return make_complex(real, imag) / make_complex((T)1, real * imag);
}
template <class T> INLINE Complex<T> sin(Complex<T> z) {
  return {sin(z.real) * cosh(z.imag), cos(z.real) * sinh(z.imag)};
}
template <class T> INLINE Complex<T> cos(Complex<T> z) { return cosh(make_complex(-z.imag, z.real)); }
template <class T> INLINE Complex<T> tan(Complex<T> z) {
  const Complex<T> rotated = tanh(make_complex(-z.imag, z.real));
  return {rotated.imag, -rotated.real};
}

// Communication within a group. One of under 32 threads is a part of a warp.
constexpr int SHUFFLE_WIDTH = GROUP_SIZE < 32 ? GROUP_SIZE : 32;
INLINE unsigned get_group_mask() {
  return ~0u >> (32 - SHUFFLE_WIDTH) << (threadIdx.x % 32 / SHUFFLE_WIDTH * SHUFFLE_WIDTH);
}
INLINE void synchronize_group() {
  if (GROUP_SIZE > 32) __syncthreads(); else __syncwarp(get_group_mask());
}
template <class T> INLINE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(get_group_mask(), +value, distance, SHUFFLE_WIDTH);
}
template <class T> INLINE T shuffle_first(T value) {
  return __shfl_sync(get_group_mask(), +value, 0, SHUFFLE_WIDTH);
}
template <class T> INLINE Complex<T> shuffle_xor(Complex<T> z, int distance) {
  return {shuffle_xor(z.real, distance), shuffle_xor(z.imag, distance)};
}
template <class T> INLINE Complex<T> shuffle_first(Complex<T> z) {
  return {shuffle_first(z.real), shuffle_first(z.imag)};
}
