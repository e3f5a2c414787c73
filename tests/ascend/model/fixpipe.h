// The way out of L0C: to global memory, or on the 950 to the UB of one of the block's AIVs.
#pragma once

#include "cube.h"
#include "sync.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

struct FixpipeParamsV220 {
  FixpipeParamsV220() = default;
  FixpipeParamsV220(model::U16 columns, model::U16 rows, model::U16 srcRows, model::U32 dstPitch, bool relu)
      : nSize(columns), mSize(rows), srcStride(srcRows), dstStride(dstPitch), reluEn(relu) {}
  FixpipeParamsV220(model::U16 columns, model::U16 rows, model::U16 srcRows, model::U32 dstPitch, bool relu,
                    QuantMode_t quant, int64_t /*deqScalar*/, model::U16 matrices, model::U16 /*srcNdStride*/,
                    model::U16 /*dstNdStride*/, model::U8 flag)
      : nSize(columns), mSize(rows), srcStride(srcRows), dstStride(dstPitch), reluEn(relu), quantPre(quant),
        ndNum(matrices), unitFlag(flag) {}

  uint16_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  uint16_t ndNum = 1;
  uint8_t unitFlag = 0;
};

enum class CO2Layout : uint8_t { ROW_MAJOR = 1 };

struct FixpipeConfig {
  CO2Layout format;
  bool isToUB = false;
};

inline constexpr FixpipeConfig CFG_ROW_MAJOR = {CO2Layout::ROW_MAJOR};

struct Nz2NdParams {
  uint16_t ndNum = 1, srcNdStride = 0;
  uint32_t dstNdStride = 0;
};

template <CO2Layout format = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 {
  FixpipeParamsArch3510() = default;
  FixpipeParamsArch3510(model::U16 columns, model::U16 rows, model::U16 srcRows, model::U32 dstPitch)
      : nSize(columns), mSize(rows), srcStride(srcRows), dstStride(dstPitch) {}

  uint16_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  QuantMode_t quantPre = NoQuant;
  uint64_t deqScalar = 0;  // no mode that reads it is modelled
  bool reluEn = false, subBlockId = false;
  uint8_t unitFlag = 0, dualDstCtl = 0;
  Nz2NdParams params;
};

namespace model {

// Calls `write(index, value)` for each element of the row-major destination.
template <class T, class U, class Params, class Write>
void drain(const LocalTensor<U>& src, const Params& shape, int64_t matrices, Write write) {
  static_assert((std::is_same_v<U, float> && is_one_of<T, float, half, bfloat16_t>) ||
                    (std::is_same_v<U, int32_t> && std::is_same_v<T, int32_t>),
                "Fixpipe between these types needs a quantisation scale, or does not exist");
  const Region& from = src.region.in(L0C);
  constexpr QuantMode_t quant = std::is_same_v<T, U> ? NoQuant : std::is_same_v<T, half> ? F322F16 : F322BF16;
  require(shape.quantPre == quant, "quantPre does not match the element types");
  require(matrices == 1 && shape.unitFlag == 0, "batches and unit flags are not modelled");
  require_range("nSize", shape.nSize, 0, 4095);
  require(shape.dstStride != 0, "dstStride is 0");
  for (int64_t row = 0; row < shape.mSize; ++row)
    for (int64_t column = 0; column < shape.nSize; ++column) {
      auto value = widen(load<U>(from.at(accumulator_index(row, column, shape.srcStride) * size_of<U>, sizeof(U))));
      if (shape.reluEn && value < 0) value = 0;
      write(row * shape.dstStride + column, narrow<T>(value));
    }
}

template <const FixpipeConfig& config, class T, class U, class Params>
void drain_to_global(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const Params& shape, int64_t matrices) {
  static_assert(!config.isToUB, "isToUB is set, but the destination is global memory");
  const Core& at = core();
  require(at.atomic == Atomic::NONE || at.atomic == Atomic::ADD, "only atomic add applies to Fixpipe");
  drain<T>(src, shape, matrices, [&](int64_t index, T value) { store_global(dst[index].bytes(), value); });
}

}  // namespace model

template <class T, class U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& shape) {
  model::begin("Fixpipe", model::Kind::AIC);
  model::require_range("mSize", shape.mSize, 0, 8192);
  model::drain_to_global<config>(dst, src, shape, shape.ndNum);
}

#if __NPU_ARCH__ == 3510
template <class T, class U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<config.format>& shape) {
  model::begin("Fixpipe", model::Kind::AIC);
  model::drain_to_global<config>(dst, src, shape, shape.params.ndNum);
}

template <class T, class U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsArch3510<config.format>& shape) {
  using namespace model;
  static_assert(config.isToUB, "a Fixpipe to UB needs a FixpipeConfig with isToUB set");
  Core& at = begin("Fixpipe", Kind::AIC);
  require(at.group != nullptr, "the kernel is not mixed, so there is no UB to write");
  if (shape.dualDstCtl != 0) {  // each AIV gets half of the rows, or half of the columns
    const bool by_rows = shape.dualDstCtl == 1;
    require(shape.dualDstCtl <= 2 && shape.quantPre == NoQuant, "a shared result cannot be converted");
    require_multiple("the extent that is halved", by_rows ? shape.mSize : shape.nSize, by_rows ? 2 : 32);
    auto part = shape;
    part.dualDstCtl = 0;
    (by_rows ? part.mSize : part.nSize) /= 2;
    for (int k : {0, 1}) {
      part.subBlockId = k;
      const int64_t first = accumulator_index(by_rows * k * part.mSize, !by_rows * k * part.nSize, shape.srcStride);
      Fixpipe<T, U, config>(dst, src[first], part);
    }
    return;
  }
  require(shape.subBlockId < at.group->ubs.size(), "the block has no such AIV");
  require_multiple("nSize", shape.nSize, 16);
  at.shared_ub = &at.group->ubs[shape.subBlockId];
  const Region& to = dst.region.in(UB);
  drain<T>(src, shape, shape.params.ndNum,
           [&](int64_t index, T value) { store(to.at(index * size_of<T>, sizeof(T)), value); });
}
#endif

}  // namespace AscendC
