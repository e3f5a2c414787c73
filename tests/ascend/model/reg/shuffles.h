// Moving elements, or the bits of masks, between lanes.
#pragma once

#include "masks.h"
#include "movement.h"

namespace AscendC {

enum class SpecialPurposeReg { AR };

template <SpecialPurposeReg>
int64_t GetSpr() {
  return model::begin_scalar("GetSpr").squeezed;
}

namespace model {

inline bool bit_at(const uint8_t* bytes, int bit) { return bytes[bit / 8] >> bit % 8 & 1; }

// Every `step`th bit.
inline std::vector<uint8_t> packed(const Reg::MaskReg& mask, int step) {
  std::vector<uint8_t> bytes(REGISTER / step / 8);
  for (int bit = 0; bit < REGISTER / step; ++bit) bytes[bit / 8] |= mask.bits[bit * step] << bit % 8;
  return bytes;
}

// Visits the blocks that have any bit of the mask.
template <class Visit>
void each_block(const Reg::MaskReg& mask, Visit visit) {
  for (int block = 0; block < REGISTER / BLOCK; ++block)
    if (std::count(mask.bits + block * BLOCK, mask.bits + (block + 1) * BLOCK, true) != 0) visit(block);
}

// A register and a mask both have 256 units, of which `size` make an element.
inline void weave(void* low, void* high, const void* x, const void* y, int size, bool separates) {
  begin_register(separates ? "DeInterleave" : "Interleave");
  uint8_t from[2 * REGISTER], to[2 * REGISTER];
  std::memcpy(from, x, REGISTER);
  std::memcpy(from + REGISTER, y, REGISTER);
  for (int element = 0; element < 2 * REGISTER / size; ++element) {
    const int woven = element * size, apart = element % 2 * REGISTER + element / 2 * size;
    std::memcpy(to + (separates ? apart : woven), from + (separates ? woven : apart), size);
  }
  std::memcpy(low, to, REGISTER);
  std::memcpy(high, to + REGISTER, REGISTER);
}

// Each bit stands for one element.
inline Reg::MaskReg spread(const uint8_t* bytes, int size) {
  Reg::MaskReg mask;
  for (int bit = 0; bit < REGISTER; ++bit) mask.bits[bit] = bit_at(bytes, bit / size);
  return mask;
}

}  // namespace model

namespace Reg {

enum class GatherMaskMode { NO_STORE_REG, STORE_REG };

#define MODEL_WEAVE(Name, separates)                                                       \
  template <class T>                                                                       \
  void Name(RegTensor<T>& low, RegTensor<T>& high, RegTensor<T>& x, RegTensor<T>& y) {     \
    model::weave(low.bytes, high.bytes, x.bytes, y.bytes, sizeof(T), separates);           \
  }                                                                                        \
  template <class T>                                                                       \
  void Name(MaskReg& low, MaskReg& high, MaskReg& x, MaskReg& y) {                         \
    model::weave(low.bits, high.bits, x.bits, y.bits, sizeof(T), separates);               \
  }
MODEL_WEAVE(Interleave, false)
MODEL_WEAVE(DeInterleave, true)
#undef MODEL_WEAVE

template <class Narrow, class Wide, HighLowPart part = HighLowPart::LOWEST>
void Pack(RegTensor<Narrow>& dst, RegTensor<Wide> src) {
  static_assert(std::is_unsigned_v<Narrow> && std::is_integral_v<Wide> && sizeof(Wide) == 2 * sizeof(Narrow));
  model::begin_register("Pack");
  constexpr int lanes = model::lanes_of<Wide>;
  dst = model::splat(Narrow{});
  for (int lane = 0; lane < lanes; ++lane) dst.set(lane + lanes * (part == HighLowPart::HIGHEST), src.get(lane));
}

template <class Wide, class Narrow, HighLowPart part = HighLowPart::LOWEST>
void UnPack(RegTensor<Wide>& dst, RegTensor<Narrow> src) {
  static_assert(std::is_signed_v<Narrow> == std::is_signed_v<Wide> && sizeof(Wide) == 2 * sizeof(Narrow));
  model::begin_register("UnPack");
  constexpr int lanes = model::lanes_of<Wide>;
  for (int lane = 0; lane < lanes; ++lane) dst.set(lane, src.get(lane + lanes * (part == HighLowPart::HIGHEST)));
}

template <HighLowPart part = HighLowPart::LOWEST>
void Pack(MaskReg& dst, MaskReg src) {
  model::begin_register("Pack");
  const int half = part == HighLowPart::HIGHEST;
  dst = model::mask_where(1, [&](int bit) { return bit / 128 == half && src.bits[bit % 128 * 2]; });
}

template <HighLowPart part = HighLowPart::LOWEST>
void UnPack(MaskReg& dst, MaskReg src) {
  model::begin_register("UnPack");
  dst = model::mask_where(2, [&](int lane) { return src.bits[lane + 128 * (part == HighLowPart::HIGHEST)]; });
}

template <class T, int16_t group>
void MaskGenWithRegTensor(MaskReg& dst, RegTensor<T>& src) {
  static_assert((sizeof(T) == 2 || sizeof(T) == 4) && 0 <= group && group < 8 * model::size_of<T>);
  model::begin_register("MaskGenWithRegTensor");
  dst = model::spread(src.bytes + group * model::lanes_of<T> / 8, sizeof(T));
}

template <class T>
MaskReg MoveMask() {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4);
  const model::Core& at = model::begin_register("MoveMask");
  const uint64_t words[] = {at.mask_low, at.mask_high};
  return model::spread(reinterpret_cast<const uint8_t*>(words), sizeof(T));
}

template <class T, class Index>
void Gather(RegTensor<T>& dst, RegTensor<T> src, RegTensor<Index> index) {
  static_assert(std::is_unsigned_v<Index> && sizeof(Index) == sizeof(T) && sizeof(T) <= 4);
  model::begin_register("Gather");
  for (int lane = 0; lane < model::lanes_of<T>; ++lane) dst.set(lane, src.get(index.get(lane) % model::lanes_of<T>));
}

template <class T = DefaultType, GatherMaskMode mode = GatherMaskMode::NO_STORE_REG, class U>
void Squeeze(U& dst, U src, MaskReg& mask) {
  using Element = typename U::ActualT;
  model::check_type<T, U, model::INTEGERS | model::FLOATS>();
  static_assert(sizeof(Element) <= 4, "there is no Squeeze of 64-bit elements");
  model::Core& at = model::begin_register("Squeeze");
  int kept = 0;
  dst = model::splat(Element{});
  for (int lane = 0; lane < model::lanes_of<Element>; ++lane)
    if (mask.bits[lane * sizeof(Element)]) dst.set(kept++, src.get(lane));
  if (mode == GatherMaskMode::STORE_REG) at.squeezed += at.last_squeezed = kept * sizeof(Element);
}

template <class T>
void Unsqueeze(RegTensor<T>& dst, MaskReg& mask) {
  static_assert(std::is_integral_v<T> && sizeof(T) <= 4, "there is no Unsqueeze of this type");
  model::begin_register("Unsqueeze");
  for (int lane = 0, count = 0; lane < model::lanes_of<T>; count += mask.bits[lane++ * sizeof(T)]) dst.set(lane, count);
}

template <SpecialPurposeReg>
void ClearSpr() {
  model::begin_register("ClearSpr").squeezed = 0;
}

}  // namespace Reg
}  // namespace AscendC
