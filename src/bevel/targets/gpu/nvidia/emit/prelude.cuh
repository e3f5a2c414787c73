// What generated kernels call. It includes no header, so NVRTC needs none installed.
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define INLINE static __device__ __forceinline__

// Neighbouring elements, as the words that hold them.
template <int BYTES> struct alignas(BYTES) Vector { u32 w[BYTES / 4]; };
template <> struct alignas(2) Vector<2> { u16 w[1]; };
template <> struct Vector<1> { u8 w[1]; };

template <class To, class From> INLINE To bits(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

INLINE u32 joined(u16 low, u16 high) { u32 y; asm("mov.b32 %0, {%1, %2};" : "=r"(y) : "h"(low), "h"(high)); return y; }
INLINE float from_f16(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE float from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
INLINE u16 to_f16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE u16 to_bf16(float x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE i32 saturated_s8(float x) { i32 y; asm("cvt.rzi.s8.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }
INLINE i32 saturated_u8(float x) { i32 y; asm("cvt.rzi.u8.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }
INLINE i32 saturated_s16(float x) { i32 y; asm("cvt.rzi.s16.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }
INLINE i32 saturated_u16(float x) { i32 y; asm("cvt.rzi.u16.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }
INLINE float fast_exp(float x) { float y; asm("ex2.approx.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f)); return y; }
INLINE float fast_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float fast_logistic(float x) {  // scaled, so that a subnormal result is kept
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(fmaf(fast_exp2(x * -1.4426950408889634f), 0.25f, 0.25f)));
  return y * 0.25f;
}

// Correctly rounded, as `rcp.rn` is and by the same steps; or NaN, for a divisor that `divide` cannot take.
INLINE float reciprocal(float d) {
  float r = __fdividef(1, d);  // not `asm`, which the compiler would repeat for each use
  i32 outside = (bits<u32>(d) - bits<u32>(0x1p-100f)) | (bits<u32>(0x1p34f) - bits<u32>(d)) | bits<u32>(d);
  return bits<float>(bits<i32>(fmaf(r, fmaf(-d, r, 1), r)) | outside >> 31);
}

// Correctly rounded quotients, from reciprocals that the compiler works out once for each divisor. One step on the
// exact remainder corrects the product (Markstein), unless the remainder underflows or the product is not finite.
template <int BYTES> INLINE Vector<BYTES> divide(Vector<BYTES> dividends, Vector<BYTES> divisors) {
  constexpr int LAST = BYTES / 4 - 1;
  Vector<BYTES> quotients;
  float doubt = 0;
#pragma unroll
  for (int k = 0; k <= LAST; k++) {
    float x = bits<float>(dividends.w[k]), d = bits<float>(divisors.w[k]), r = reciprocal(d), q = __fmul_rn(x, r);
    quotients.w[k] = bits<u32>(fmaf(-fmaf(d, q, -x), r, q));  // these signs keep a zero's
    doubt = fmaf(fabsf(q), __saturatef(fmaf(fabsf(x), -0x1p90f, 2)), doubt);  // the factor is 1 if |x| <= 2^-90
  }
  if (doubt == 0) return quotients;
#pragma unroll 1
  for (int turn = 0; turn <= LAST; turn++) {  // the lanes rotate past one division, which keeps this rare code short
    u32 q = bits<u32>(bits<float>(dividends.w[0]) / bits<float>(divisors.w[0]));
#pragma unroll
    for (int k = 0; k < LAST; k++) dividends.w[k] = dividends.w[k + 1], divisors.w[k] = divisors.w[k + 1];
    dividends.w[LAST] = q;
  }
  return dividends;
}

INLINE float minimum(float x, float y) { float z; asm("min.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z; }
INLINE float maximum(float x, float y) { float z; asm("max.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y)); return z; }
INLINE double minimum(double x, double y) { return x != x || y != y ? x + y : fmin(x, y); }
INLINE double maximum(double x, double y) { return x != x || y != y ? x + y : fmax(x, y); }
INLINE u32 high_product(u32 x, u32 y) { return __umulhi(x, y); }
INLINE u64 high_product(u64 x, u64 y) { return __umul64hi(x, y); }
INLINE i32 popcount(u32 x) { return __popc(x); }
INLINE i32 popcount(u64 x) { return __popcll(x); }
INLINE i64 nanoseconds() { i64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; }

// A loop that never repeats, which ptxas cannot know.
INLINE void end_basic_block() {
  asm volatile("{ .reg .pred p; .reg .u64 t; again: mov.u64 t, %clock64; setp.eq.u64 p, t, 0; @p bra again; }");
}

INLINE u64 descriptor(u32 low, u32 high) { return (u64)high << 32 | low; }
INLINE u32 shared_address(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// Keeps the compiler from moving a use of these registers across an asynchronous instruction.
template <int N> INLINE void pin(float (&registers)[N]) {
#pragma unroll
  for (int k = 0; k < N; k++) asm volatile("" : "+f"(registers[k]) :: "memory");
}
template <class Word, int N> INLINE void pin(Word (&registers)[N]) {
#pragma unroll
  for (int k = 0; k < N; k++) asm volatile("" : "+r"(registers[k]) :: "memory");
}

// An atomic that the hardware lacks, by compare-and-swap on the word that holds the element.
template <bool SYSTEM, class Word> INLINE Word compare_swap(Word* at, Word expected, Word desired) {
  if constexpr (SYSTEM) return atomicCAS_system(at, expected, desired);
  else return atomicCAS(at, expected, desired);
}
template <bool SYSTEM, class T, class Change> INLINE T atomic_change(T* at, Change change) {
  if constexpr (sizeof(T) == 8) {
    u64 seen = *(volatile u64*)at, expected;
    do {
      expected = seen;
      seen = compare_swap<SYSTEM>((u64*)at, expected, bits<u64>(change(bits<T>(expected))));
    } while (seen != expected);
    return bits<T>(seen);
  } else {
    u32 *word = (u32*)((char*)at - ((u64)at & 3)), shift = 8 * ((u64)at & 3), field = ~0u >> (32 - 8 * sizeof(T));
    u32 seen = *(volatile u32*)word, expected;
    do {
      u32 changed = bits<Vector<sizeof(T)>>(change(bits<T>((expected = seen) >> shift))).w[0];
      seen = compare_swap<SYSTEM>(word, expected, expected & ~(field << shift) | changed << shift);
    } while (seen != expected);
    return bits<T>(seen >> shift);
  }
}
