// A host model of the Ascend C basic API on Atlas A2 and the Ascend 950, in the static-tensor style.
//
// It follows the vendor's documented signatures and shares nothing with Bevel's simulator, so that the two can
// disagree. Every instruction completes at once: the model finds wrong calls, addresses and values, but not races
// between pipes. Where the device would wrap a field, skip a call or do something undefined, the model aborts.
//
// Build with `g++ -std=c++17 -pthread` and run a kernel with `model::launch`. The chip is A2 unless
// `-D__NPU_ARCH__=3510` selects the 950, where the memory-based vector calls keep to A2's element types.
#pragma once

#define __global__
#define __aicore__
#define __vector__
#define __cube__
#define __mix__(cubes, vectors)
#define __gm__
#define __ubuf__
#define GM_ADDR __gm__ uint8_t*

// The vendor's macros expand to `constexpr(...)`. The init-statement rejects `!` and extra parentheses as that does.
#define ASCEND_IS_AIC (; ::AscendC::model::core().kind != ::AscendC::model::Kind::AIV)
#define ASCEND_IS_AIV (; ::AscendC::model::core().kind != ::AscendC::model::Kind::AIC)

#include "copies.h"
#include "cube.h"
#include "elementwise.h"
#include "fixpipe.h"
#include "launch.h"
#include "movement.h"
#include "reductions.h"
#include "scalar.h"
#include "sync.h"

#if __NPU_ARCH__ == 3510
#define __simd_vf__
#define __simd_callee__

#include "mutexes.h"
#include "reg/arithmetic.h"
#include "reg/casts.h"
#include "reg/masks.h"
#include "reg/memory.h"
#include "reg/movement.h"
#include "reg/reductions.h"
#include "reg/shuffles.h"
#include "reg/transfers.h"
#endif

namespace model = AscendC::model;
