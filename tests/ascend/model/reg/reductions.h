// Reducing a register to its first lanes.
#pragma once

#include "registers.h"

namespace AscendC {

enum class ReduceType { SUM, MAX, MIN };

namespace model {

// Neighbours are added in pairs, and every partial sum is rounded.
template <class To, class From>
To tree_sum(const Reg::RegTensor<From>& src, const Reg::MaskReg& mask, int first, int lanes) {
  if (lanes == 1) return mask.bits[first * sizeof(From)] ? static_cast<To>(src.get(first)) : To{};
  const To low = tree_sum<To>(src, mask, first, lanes / 2);
  const To high = tree_sum<To>(src, mask, first + lanes / 2, lanes / 2);
  return result_in<To>(wrapping(widen(low)) + wrapping(widen(high)));
}

// Writes the extreme to lane 0 and the bits of its first index to lane 1.
template <bool is_max, class T>
void find_extreme(Reg::RegTensor<T>& dst, const Reg::RegTensor<T>& src, const Reg::MaskReg& mask) {
  using Limits = std::numeric_limits<decltype(number_at(src, 0))>;
  auto best = is_max ? (Limits::has_infinity ? -Limits::infinity() : Limits::min())
                     : (Limits::has_infinity ? Limits::infinity() : Limits::max());
  uint64_t index = 0;
  for (int lane = 0; lane < lanes_of<T> && best == best; ++lane) {
    if (!mask.bits[lane * sizeof(T)]) continue;
    const decltype(best) next = extreme<is_max, decltype(best)>(best, number_at(src, lane));
    if (std::memcmp(&next, &best, sizeof best) != 0) index = lane;
    best = next;
  }
  dst.set(0, static_cast<T>(best));
  dst.set(1, load<T>(&index));
}

template <class T>
using SumOf =
    std::conditional_t<is_one_of<T, int16_t>, int32_t, std::conditional_t<is_one_of<T, uint16_t>, uint32_t, T>>;

}  // namespace model

namespace Reg {

using AscendC::ReduceType;

template <ReduceType type = ReduceType::SUM, class T = DefaultType, class U = DefaultType,
          MaskMergeMode mode = MaskMergeMode::ZEROING, class S, class V>
void Reduce(S& dst, V src, MaskReg mask) {
  using namespace model;
  using To = typename S::ActualT;
  using From = typename V::ActualT;
  check_type<T, S, WIDE_INTEGERS | FLOATS>();
  check_type<U, V, WIDE_INTEGERS | FLOATS>();
  check_merging<mode>();
  static_assert(std::is_same_v<To, std::conditional_t<type == ReduceType::SUM, SumOf<From>, From>>,
                "16-bit integers sum to 32 bits, and every other result has the source's type");
  begin_register("Reduce");
  dst = splat(To{});
  if constexpr (type == ReduceType::SUM) {
    dst.set(0, tree_sum<To>(src, mask, 0, lanes_of<From>));
  } else {
    find_extreme<type == ReduceType::MAX>(dst, src, mask);
  }
}

enum class PairReduce { SUM };

template <PairReduce = PairReduce::SUM, class T>
void PairReduceElem(RegTensor<T>& dst, RegTensor<T> src, MaskReg mask) {
  model::check_type<T, RegTensor<T>, model::FLOATS>();
  model::begin_register("PairReduceElem");
  dst = model::splat(T{});
  for (int pair = 0; pair < model::lanes_of<T> / 2; ++pair) dst.set(pair, model::tree_sum<T>(src, mask, 2 * pair, 2));
}

enum class HistogramsBinType { BIN0, BIN1 };
enum class HistogramsType { FREQUENCY, ACCUMULATE };

template <class T, class Count, HistogramsBinType half, HistogramsType type>
void Histograms(RegTensor<Count>& dst, RegTensor<T> src, MaskReg& mask) {
  static_assert(std::is_same_v<T, uint8_t> && std::is_same_v<Count, uint16_t>, "bytes are counted in uint16_t");
  model::begin_register("Histograms");
  for (int bin = 0; bin < 128; ++bin)
    for (int lane = 0; lane < model::REGISTER; ++lane) {
      const int x = src.get(lane), value = bin + 128 * (half == HistogramsBinType::BIN1);
      if (mask.bits[lane] && (type == HistogramsType::FREQUENCY ? x == value : x <= value))
        dst.set(bin, dst.get(bin) + 1);
    }
}

}  // namespace Reg
}  // namespace AscendC
