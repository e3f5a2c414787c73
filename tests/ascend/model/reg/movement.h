// Filling, copying and selecting the lanes of registers.
#pragma once

#include "registers.h"

namespace AscendC::Reg {

enum class IndexOrder { INCREASE_ORDER, DECREASE_ORDER };
enum class HighLowPart { LOWEST, HIGHEST };

template <class T = DefaultType, class Scalar, class U>
void Duplicate(U& dst, Scalar scalar) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::begin_register("Duplicate");
  dst = model::splat(model::scalar_operand<typename U::ActualT>(scalar));
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, class Scalar, class U>
void Duplicate(U& dst, Scalar scalar, MaskReg& mask) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::check_merging<mode, true>();
  model::begin_register("Duplicate");
  const auto value = model::scalar_operand<typename U::ActualT>(scalar);
  model::write_register<mode>(dst, mask, [&](int) { return value; });
}

template <class T = DefaultType, HighLowPart part = HighLowPart::LOWEST,
          MaskMergeMode mode = MaskMergeMode::ZEROING, class U>
void Duplicate(U& dst, U& src, MaskReg& mask) {
  Duplicate<T, mode>(dst, src.get(part == HighLowPart::LOWEST ? 0 : model::lanes_of<typename U::ActualT> - 1), mask);
}

template <class T = DefaultType, IndexOrder order = IndexOrder::INCREASE_ORDER, class Scalar, class U>
void Arange(U& dst, Scalar lowest) {
  using Element = typename U::ActualT;
  model::check_type<T, U, model::SIGNED | model::FLOATS>();
  model::begin_register("Arange");
  const auto start = model::wrapping(model::widen(model::scalar_operand<Element>(lowest)));
  constexpr int last = model::lanes_of<Element> - 1;
  for (int step = 0; step <= last; ++step)
    dst.set(order == IndexOrder::INCREASE_ORDER ? step : last - step, model::result_in<Element>(start + step));
}

template <class T = DefaultType, class U>
void Move(U& dst, U& src) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::begin_register("Move");
  dst = src;
}

template <class T = DefaultType, MaskMergeMode mode = MaskMergeMode::MERGING, class U>
void Move(U& dst, U& src, MaskReg mask) {
  static_assert(mode == MaskMergeMode::MERGING, "a masked Move can only merge");
  model::check_type<T, U, model::ANY_TYPE>();
  model::begin_register("Move");
  model::write_register<mode>(dst, mask, [&](int lane) { return src.get(lane); });
}

template <class T = DefaultType, class U>
void Select(U& dst, U& src0, U& src1, MaskReg& mask) {
  model::check_type<T, U, model::ANY_TYPE>();
  model::begin_register("Select");
  U result = src1;
  model::write_register<MaskMergeMode::MERGING>(result, mask, [&](int lane) { return src0.get(lane); });
  dst = result;
}

}  // namespace AscendC::Reg
