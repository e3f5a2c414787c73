// Arithmetic, logic and shifts on registers.
#pragma once

#include "casts.h"

namespace AscendC {

enum class ExpAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };
enum class LnAlgo { INTRINSIC, PRECISION_1ULP_FTZ_TRUE, PRECISION_1ULP_FTZ_FALSE };
enum class SqrtAlgo {
  INTRINSIC, FAST_INVERSE, PRECISION_1ULP_FTZ_TRUE, PRECISION_0ULP_FTZ_FALSE, PRECISION_1ULP_FTZ_FALSE,
};
enum class DivAlgo {
  INTRINSIC, DIFF_COMPENSATION, PRECISION_1ULP_FTZ_TRUE, PRECISION_0ULP_FTZ_TRUE, PRECISION_0ULP_FTZ_FALSE,
  PRECISION_1ULP_FTZ_FALSE,
};

namespace Reg {

struct ExpSpecificMode {
  MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
  ExpAlgo algo = ExpAlgo::INTRINSIC;
};

struct LnSpecificMode {
  MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
  LnAlgo algo = LnAlgo::INTRINSIC;
};

// Only their default modes are modelled.
using Log2SpecificMode = LnSpecificMode;
using Log10SpecificMode = LnSpecificMode;

struct SqrtSpecificMode {
  MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
  bool precisionMode = false;
  SqrtAlgo algo = SqrtAlgo::INTRINSIC;
};

struct DivSpecificMode {
  MaskMergeMode mrgMode = MaskMergeMode::ZEROING;
  bool precisionMode = false;
  DivAlgo algo = DivAlgo::INTRINSIC;
};

}  // namespace Reg

namespace model {

// These instructions take a MaskMergeMode or a pointer to their own kind of mode.
template <class Mode>
constexpr Mode mode_from(Reg::MaskMergeMode merging) {
  return {merging};
}

template <class Mode>
constexpr Mode mode_from(const Mode* mode) {
  return *mode;
}

template <class Mode>
constexpr bool keeps_subnormals(Mode mode) {
  return mode.algo == decltype(mode.algo)::PRECISION_1ULP_FTZ_FALSE;
}

constexpr bool is_for_float_only(Reg::SqrtSpecificMode mode) {
  return mode.precisionMode || mode.algo == SqrtAlgo::FAST_INVERSE || mode.algo == SqrtAlgo::PRECISION_0ULP_FTZ_FALSE;
}

constexpr bool is_for_float_only(Reg::DivSpecificMode mode) {
  return mode.precisionMode || mode.algo == DivAlgo::DIFF_COMPENSATION ||
         mode.algo == DivAlgo::PRECISION_0ULP_FTZ_TRUE || mode.algo == DivAlgo::PRECISION_0ULP_FTZ_FALSE;
}

template <class Mode>
constexpr bool is_for_float_only(Mode) {
  return false;
}

constexpr bool keeps_subnormals(Reg::SqrtSpecificMode mode) {
  return mode.algo != SqrtAlgo::INTRINSIC && mode.algo != SqrtAlgo::PRECISION_1ULP_FTZ_TRUE;
}

constexpr bool keeps_subnormals(Reg::DivSpecificMode mode) {
  return mode.algo == DivAlgo::PRECISION_0ULP_FTZ_FALSE || mode.algo == DivAlgo::PRECISION_1ULP_FTZ_FALSE;
}

// Applies `function` with the mode's treatment of subnormals, in the operands as well as in the result.
template <class Mode, auto given, class T, class Function, class... Sources>
void approximate(Reg::RegTensor<T>& dst, const Reg::MaskReg& mask, Function function, const Sources&... sources) {
  constexpr Mode mode = mode_from<Mode>(given);
  check_merging<mode.mrgMode>();
  static_assert(std::is_same_v<T, float> || !is_for_float_only(mode), "this mode is only for float");
  const double smallest = keeps_subnormals(mode) ? 0 : std::ldexp(1.0, FORMAT<T>.min_exponent);
  const auto flush = [&](double value) { return std::fabs(value) < smallest ? std::copysign(0.0, value) : value; };
  write_register(dst, mask,
                 [&](int lane) { return result_in<T>(flush(function(flush(number_at(sources, lane))...))); });
}

// Where a lane's result is undefined the model gives all ones and carries on, as nothing may use that lane.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  return static_cast<T>(static_cast<__int128>(a) / b);
}

// Unlike C++, the device keeps the sign bit of a signed element and shifts only the bits below it.
template <class T>
T shifted_left(T value, int64_t amount) {
  constexpr uint64_t moving = std::numeric_limits<T>::max();
  if (amount < 0) return static_cast<T>(-1);
  if (amount > 8 * size_of<T>) return 0;
  const uint64_t bits = wrapping(value), moved = amount < 64 ? bits << amount : 0;
  return static_cast<T>((bits & ~moving) | (moved & moving));
}

template <class T>
T shifted_right(T value, int64_t amount) {
  if (amount < 0) return static_cast<T>(-1);
  return static_cast<T>(static_cast<__int128>(value) >> std::min<int64_t>(amount, 64));
}

// The product is exact in a double. Rounding the sum to odd lets the caller round it as if for the first time.
inline double multiply_add(double a, double b, double c) {
  const double product = a * b, sum = product + c, part = sum - product;
  const double error = (product - (sum - part)) + (c - part);
  if (!std::isfinite(sum) || error == 0 || load<uint64_t>(&sum) % 2 == 1) return sum;
  return std::nextafter(sum, std::copysign(HUGE_VAL, error));
}

inline uint64_t multiply_add(uint64_t a, uint64_t b, uint64_t c) { return a * b + c; }

template <class Number>
auto magnitude(Number value) {
  return std::signbit(value) ? -wrapping(value) : wrapping(value);
}

}  // namespace model

namespace Reg {

// `result` is written in terms of the sources `a` and `b` and the old destination `old`, with the model in scope.
#define MODEL_BINARY(Name, types, can_merge, result)                                                                 \
  template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                             \
  void Name(U& dst, U& src0, U& src1, MaskReg& mask) {                                                               \
    using namespace model;                                                                                           \
    check_type<T, U, types>();                                                                                       \
    check_merging<mode, can_merge>();                                                                                \
    begin_register(#Name);                                                                                           \
    write_register<mode>(dst, mask, [&](int lane) {                                                                  \
      [[maybe_unused]] const auto a = number_at(src0, lane), b = number_at(src1, lane), old = number_at(dst, lane);  \
      return result_in<typename U::ActualT>(result);                                                                 \
    });                                                                                                              \
  }

#define MODEL_WITH_SCALAR(Name, types, Binary)                                                                       \
  template <class T = DefaultType, class Scalar, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>               \
  void Name(U& dst, U& src, Scalar scalar, MaskReg& mask) {                                                          \
    using namespace model;                                                                                           \
    check_type<T, U, types>();                                                                                       \
    check_merging<mode>();                                                                                           \
    begin_register(#Name);                                                                                           \
    U scalars = splat(scalar_operand<typename U::ActualT>(scalar));                                                  \
    Binary(dst, src, scalars, mask);                                                                                 \
  }

#define MODEL_UNARY(Name, types, result)                                                                             \
  template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>                             \
  void Name(U& dst, U& src, MaskReg& mask) {                                                                         \
    using namespace model;                                                                                           \
    check_type<T, U, types>();                                                                                       \
    check_merging<mode>();                                                                                           \
    begin_register(#Name);                                                                                           \
    write_register(dst, mask, [&](int lane) {                                                                        \
      const auto a = number_at(src, lane);                                                                           \
      return result_in<typename U::ActualT>(result);                                                                 \
    });                                                                                                              \
  }

#define MODEL_APPROXIMATE(Name, function)                                                                            \
  template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>                                      \
  void Name(U& dst, U& src, MaskReg& mask) {                                                                         \
    model::check_type<T, U, model::FLOATS>();                                                                        \
    model::begin_register(#Name);                                                                                    \
    model::approximate<Name##SpecificMode, mode>(dst, mask, [](double a) { return function(a); }, src);              \
  }

// Defines the shift by a register, and under the same name with an `s` the shift by a scalar.
#define MODEL_SHIFT(Name, function)                                                                                  \
  template <class T = DefaultType, class Amount = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING,          \
            class U, class V>                                                                                        \
  void Name(U& dst, U& src, V& amounts, MaskReg& mask) {                                                             \
    model::check_type<T, U, model::INTEGERS>();                                                                      \
    model::check_type<Amount, V, model::SIGNED>();                                                                   \
    model::check_merging<mode>();                                                                                    \
    static_assert(sizeof(typename U::ActualT) == sizeof(typename V::ActualT), "the amounts have another width");     \
    model::begin_register(#Name);                                                                                    \
    model::write_register(dst, mask, [&](int lane) { return function(src.get(lane), amounts.get(lane)); });          \
  }                                                                                                                  \
  template <class T = DefaultType, class Amount, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>               \
  void Name##s(U& dst, U& src, Amount amount, MaskReg& mask) {                                                       \
    model::check_type<T, U, model::INTEGERS>();                                                                      \
    model::check_merging<mode>();                                                                                    \
    static_assert(std::is_same_v<Amount, int16_t>, "a scalar shift amount is an int16_t");                           \
    model::begin_register(#Name "s");                                                                                \
    model::require(amount >= 0, "the amount is negative");                                                           \
    model::write_register(dst, mask, [&](int lane) { return function(src.get(lane), amount); });                     \
  }

MODEL_BINARY(Add, ANY_TYPE, true, wrapping(a) + wrapping(b))
MODEL_BINARY(Sub, ANY_TYPE, false, wrapping(a) - wrapping(b))
MODEL_BINARY(Mul, WIDE_INTEGERS | FLOATS | BFLOAT16, false, wrapping(a) * wrapping(b))
MODEL_BINARY(Max, ANY_TYPE, true, extreme<true>(a, b))
MODEL_BINARY(Min, ANY_TYPE, true, extreme<false>(a, b))
MODEL_BINARY(And, INTEGERS, false, a & b)
MODEL_BINARY(Or, INTEGERS, false, a | b)
MODEL_BINARY(Xor, INTEGERS, false, a ^ b)
MODEL_BINARY(MulAddDst, WIDE_INTEGERS | FLOATS | BFLOAT16, false, multiply_add(wrapping(a), wrapping(b), wrapping(old)))
MODEL_BINARY(MulDstAdd, FLOATS | BFLOAT16, false, multiply_add(old, a, b))
MODEL_BINARY(AbsSub, WIDE_SIGNED | FLOATS, false, a > b ? wrapping(a) - wrapping(b) : wrapping(b) - wrapping(a))
MODEL_BINARY(Prelu, FLOATS, false, a > 0 ? a : a * b)

MODEL_WITH_SCALAR(LeakyRelu, FLOATS, Prelu)
MODEL_WITH_SCALAR(Axpy, WIDE_INTEGERS | FLOATS, MulAddDst)
MODEL_WITH_SCALAR(Adds, ANY_TYPE, Add)
MODEL_WITH_SCALAR(Muls, WIDE_INTEGERS | FLOATS, Mul)
MODEL_WITH_SCALAR(Maxs, ANY_TYPE, Max)
MODEL_WITH_SCALAR(Mins, ANY_TYPE, Min)

MODEL_UNARY(Abs, SIGNED | FLOATS, magnitude(a))
MODEL_UNARY(Relu, WIDE_SIGNED | FLOATS, a <= 0 ? 0 : a)
MODEL_UNARY(Neg, SIGNED | FLOATS, -wrapping(a))

MODEL_APPROXIMATE(Exp, std::exp)
MODEL_APPROXIMATE(Ln, std::log)
MODEL_APPROXIMATE(Log2, std::log2)
MODEL_APPROXIMATE(Log10, std::log10)
MODEL_APPROXIMATE(Sqrt, std::sqrt)

MODEL_SHIFT(ShiftLeft, model::shifted_left)
MODEL_SHIFT(ShiftRight, model::shifted_right)

#undef MODEL_BINARY
#undef MODEL_WITH_SCALAR
#undef MODEL_UNARY
#undef MODEL_APPROXIMATE
#undef MODEL_SHIFT

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class U>
void Not(U& dst, U& src, MaskReg& mask) {
  model::check_type<T, U, model::INTEGERS | model::FLOATS>();
  model::check_merging<mode>();
  model::begin_register("Not");
  U inverted = src;
  for (uint8_t& byte : inverted.bytes) byte = ~byte;
  model::write_register(dst, mask, [&](int lane) { return inverted.get(lane); });
}

template <class T = DefaultType, class U>
void Mull(U& low, U& high, U& src0, U& src1, MaskReg& mask) {
  using Word = typename U::ActualT;
  model::check_type<T, U, model::INTEGERS>();
  static_assert(sizeof(Word) == 4, "Mull takes 32-bit integers");
  model::begin_register("Mull");
  const U x = src0, y = src1;
  const auto product = [&](int lane) { return static_cast<__int128>(x.get(lane)) * y.get(lane); };
  model::write_register(low, mask, [&](int lane) { return static_cast<Word>(product(lane)); });
  model::write_register(high, mask, [&](int lane) { return static_cast<Word>(product(lane) >> 32); });
}

template <class T>
void AddC(MaskReg& carry, RegTensor<T>& dst, RegTensor<T> src0, RegTensor<T> src1, MaskReg carried, MaskReg mask) {
  static_assert(model::is_one_of<T, int32_t, uint32_t>, "a carry needs 32-bit integers");
  model::begin_register("AddC");
  const auto sum = [&](int lane) {
    return uint64_t{static_cast<uint32_t>(src0.get(lane))} + static_cast<uint32_t>(src1.get(lane)) + carried.bits[4 * lane];
  };
  model::write_register(dst, mask, [&](int lane) { return static_cast<T>(sum(lane)); });
  for (int bit = 0; bit < model::REGISTER; ++bit) carry.bits[bit] = bit % 4 == 0 && mask.bits[bit] && sum(bit / 4) >> 32;
}

template <class T>
void SubC(MaskReg& carry, RegTensor<T>& dst, RegTensor<T>& src0, RegTensor<T> src1, MaskReg& carried, MaskReg& mask) {
  Not(src1, src1, mask);
  AddC(carry, dst, src0, src1, carried, mask);
}

template <class T, class From, RegLayout layout = RegLayout::ZERO>
void ExpSub(RegTensor<T>& dst, RegTensor<From> src0, RegTensor<From> src1, MaskReg& mask) {
  static_assert(std::is_same_v<T, float> && model::is_one_of<From, half, float>, "there is no ExpSub on these types");
  model::begin_register("ExpSub");
  model::write_register(dst, mask, [&](int lane) {
    const int in = sizeof(From) == 2 ? 2 * lane + static_cast<int>(layout) : lane;
    return static_cast<float>(model::number_at(src0, in) - model::number_at(src1, in));
  });
  Exp(dst, dst, mask);
}

template <class T = DefaultType, auto mode = MaskMergeMode::ZEROING, class U>
void Div(U& dst, U& src0, U& src1, MaskReg& mask) {
  using namespace model;
  check_type<T, U, WIDE_INTEGERS | FLOATS>();
  begin_register("Div");
  if constexpr (std::is_integral_v<typename U::ActualT>) {
    constexpr DivSpecificMode specific = mode_from<DivSpecificMode>(mode);
    check_merging<specific.mrgMode>();
    static_assert(!is_for_float_only(specific) && !keeps_subnormals(specific), "this mode is not for integers");
    write_register(dst, mask, [&](int lane) { return quotient(src0.get(lane), src1.get(lane)); });
  } else {
    approximate<DivSpecificMode, mode>(dst, mask, [](double a, double b) { return a / b; }, src0, src1);
  }
}

}  // namespace Reg
}  // namespace AscendC
