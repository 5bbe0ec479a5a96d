// The vector code for one instruction set. The build compiles this file once for each, naming it in JAXINFER_ISA.
// The headers below are parts of this one unit, in order of dependence, and use nothing from the standard library.
#include "../formats.h"
#include "../half.h"
#include "../kernels.h"

#if defined(JAXINFER_EMULATED) && (defined(JAXINFER_ISA_avx512vnni) || defined(JAXINFER_ISA_avxvnni))
#include "emulated_intrinsics.h"
#elif defined(JAXINFER_ISA_neon)
#include <arm_neon.h>
#elif !defined(JAXINFER_ISA_portable)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED_FOR _Pragma("GCC unroll 16") for
#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace jaxinfer::JAXINFER_ISA {
namespace {

#if defined(JAXINFER_ISA_avx512vnni)
#include "isa_avx512.h"
#elif defined(JAXINFER_ISA_avx2) || defined(JAXINFER_ISA_avxvnni)
#include "isa_avx2.h"
#elif defined(JAXINFER_ISA_neon)
#include "isa_neon.h"
#else
#include "isa_portable.h"
#endif

// clang-format off
#include "arithmetic.h"
#include "rowwise.h"
#include "float_tile.h"
#include "unpack.h"
#include "packed_tile.h"
#ifdef JAXINFER_ISA_avx2
#include "token_tile.h"
#else
constexpr auto cross_tokens = nullptr;
#endif
#include "project.h"
#include "low_rank.h"
#include "page_writer.h"
#include "page_products.h"
#include "attend.h"
#include "elementwise.h"
#include "convolve.h"
#include "delta.h"
#include "probes.h"
// clang-format on

}  // namespace

extern const Kernels kKernels = {
    NAME_OF(JAXINFER_ISA), rms_norm,      rope,        quantize_token, cross_tokens, project,
    to_low_rank,           from_low_rank, write_token, pack_page,      attend_split, attend,
    sigmoid_gate,          gelu_gate,     soft_cap,    convolve,       delta_head,   multiply_adds,
    read_through};

}  // namespace jaxinfer::JAXINFER_ISA
