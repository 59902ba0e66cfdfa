//! The instructions that multiply two panels of `bf16` into a tile.

use std::sync::LazyLock;

use pulp::Simd;

use super::block::{SIDE, Step, TILE, Tile};

/// An instruction set for `bf16` products. A value exists only if this processor supports it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Engine(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Intel's matrix registers.
    #[cfg(target_arch = "x86_64")]
    Amx,
    /// AVX-512's dot products of pairs.
    #[cfg(target_arch = "x86_64")]
    Pairs,
    /// Multiply-adds of `f32`.
    Widened,
}

impl Engine {
    /// The engines that this processor supports, the fastest first.
    pub fn all() -> impl Iterator<Item = Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            x86::may_use_amx().then_some(Kind::Amx),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512bf16").then_some(Kind::Pairs),
            Some(Kind::Widened),
        ];
        kinds.into_iter().flatten().map(Self)
    }

    pub fn best() -> Self {
        static BEST: LazyLock<Option<Engine>> = LazyLock::new(|| Engine::all().next());
        BEST.unwrap_or(Self(Kind::Widened))
    }

    /// Sets the registers up for `work`, which stays on this thread.
    pub fn using(self, work: impl FnOnce()) {
        match self.0 {
            // SAFETY: the engine exists, so the processor has these instructions.
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => unsafe { x86::with_amx(work) },
            _ => work(),
        }
    }

    /// Overwrites `tile`, or at least its first `rows` rows, with the product of two panels.
    ///
    /// # Safety
    /// The caller runs inside [`Engine::using`].
    #[inline(always)]
    pub unsafe fn multiply<S: Simd>(
        self,
        simd: S,
        (left, rows): (&[Step], usize),
        right: &[Step],
        tile: &mut Tile,
    ) {
        match self.0 {
            // SAFETY: the engine exists, so the processor has AMX, and the caller is inside `using`.
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => unsafe { x86::by_amx(left, right, tile) },
            // SAFETY: the engine exists, so the processor has these instructions.
            #[cfg(target_arch = "x86_64")]
            Kind::Pairs => unsafe { x86::by_pairs((left, rows), right, tile) },
            Kind::Widened => widened(simd, (left, rows), right, tile),
        }
    }
}

/// Sums four rows by two vectors at a time.
#[inline(always)]
fn widened<S: Simd>(simd: S, (left, rows): (&[Step], usize), right: &[Step], tile: &mut Tile) {
    const ROWS: usize = 4;
    let (shift, mask) = (simd.splat_u32s(16), simd.splat_u32s(0xffff_0000));
    for row in (0..rows).step_by(ROWS) {
        for column in (0..TILE).step_by(2 * S::F32_LANES) {
            let mut sums = [[simd.splat_f32s(0.0); 2]; ROWS];
            for (left, right) in left.iter().zip(right) {
                let lefts = &left[row / SIDE].0[row % SIDE..][..ROWS];
                for pair in 0..SIDE {
                    let mut rights = [[simd.splat_f32s(0.0); 2]; 2];
                    for (halves, at) in rights.iter_mut().zip([column, column + S::F32_LANES]) {
                        let words = S::as_simd_u32s(&right[at / SIDE].0[pair][at % SIDE..]).0[0];
                        halves[0] =
                            simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(words, shift));
                        halves[1] = simd.transmute_f32s_u32s(simd.and_u32s(words, mask));
                    }
                    for (sums, left) in sums.iter_mut().zip(lefts) {
                        let word = simd.splat_u32s(left[pair]);
                        let low = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(word, shift));
                        let high = simd.transmute_f32s_u32s(simd.and_u32s(word, mask));
                        for (sum, right) in sums.iter_mut().zip(rights) {
                            *sum = simd.mul_add_e_f32s(low, right[0], *sum);
                            *sum = simd.mul_add_e_f32s(high, right[1], *sum);
                        }
                    }
                }
            }
            for (out, sums) in tile.0[row..].iter_mut().zip(sums) {
                S::as_mut_simd_f32s(&mut out[column..]).0[..2].copy_from_slice(&sums);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid_count, __m512, __m512bh, _mm512_dpbf16_ps, _mm512_setzero_ps};

    use super::{SIDE, Step, Tile};

    /// Whether the processor has AMX for `bf16`, and the system lets this process use it.
    pub fn may_use_amx() -> bool {
        const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        // A processor with AVX-512 has leaf 7.
        is_x86_feature_detected!("avx512bf16")
            && __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
            && ask_for_amx()
    }

    #[cfg(target_os = "linux")]
    fn ask_for_amx() -> bool {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the call takes no pointer, and only lets the process's threads use more registers.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }

    #[cfg(not(target_os = "linux"))]
    fn ask_for_amx() -> bool {
        false
    }

    /// Gives all eight registers 16 rows of 64 bytes during `work`.
    ///
    /// # Safety
    /// [`may_use_amx`] has returned true.
    pub unsafe fn with_amx(work: impl FnOnce()) {
        let mut config = [0u8; 64];
        // The palette, then each register's width as a `u16`, then its rows.
        config[0] = 1;
        (0..8).for_each(|at| (config[16 + 2 * at], config[48 + at]) = (64, SIDE as u8));
        // SAFETY: the caller upholds the safety contract, and the configuration is valid. Rust
        // keeps nothing in the tile registers.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, readonly)) };
        work();
        // SAFETY: the caller upholds the safety contract. Registers in use would slow every switch
        // of threads.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }

    /// # Safety
    /// The caller runs inside [`with_amx`].
    #[inline(always)]
    pub unsafe fn by_amx(left: &[Step], right: &[Step], tile: &mut Tile) {
        assert!(!left.is_empty() && left.len() == right.len());
        // SAFETY: the caller upholds the safety contract. The assembly reads each step's two
        // blocks, and writes the four quarters of the tile.
        unsafe {
            asm!(
                "tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3",
                "2:",
                "tileloadd tmm4, [{left} + {line}]",
                "tileloaddt1 tmm6, [{right} + {line}]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{right} + {line} + 1024]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{left} + {line} + 1024]",
                "tdpbf16ps tmm2, tmm5, tmm6",
                "tdpbf16ps tmm3, tmm5, tmm7",
                "add {left}, 2048", "add {right}, 2048",
                "dec {steps}", "jnz 2b",
                "tilestored [{tile} + {line} * 2], tmm0",
                "tilestored [{tile} + {line} * 2 + 64], tmm1",
                "tilestored [{tile} + {line} * 2 + 2048], tmm2",
                "tilestored [{tile} + {line} * 2 + 2112], tmm3",
                left = inout(reg) left.as_ptr() => _,
                right = inout(reg) right.as_ptr() => _,
                steps = inout(reg) left.len() => _,
                tile = in(reg) tile.0.as_mut_ptr(),
                line = in(reg) 64usize,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack),
            );
        }
    }

    /// Sums eight whole rows at a time.
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub fn by_pairs((left, rows): (&[Step], usize), right: &[Step], tile: &mut Tile) {
        const ROWS: usize = 8;
        // SAFETY: any 64 bytes are a vector of `bf16`.
        let vector = |words: [u32; SIDE]| unsafe { std::mem::transmute::<_, __m512bh>(words) };
        for row in (0..rows).step_by(ROWS) {
            let mut sums = [[_mm512_setzero_ps(); 2]; ROWS];
            for (left, right) in left.iter().zip(right) {
                let lefts = &left[row / SIDE].0[row % SIDE..][..ROWS];
                for pair in 0..SIDE {
                    let rights = [vector(right[0].0[pair]), vector(right[1].0[pair])];
                    for (sums, left) in sums.iter_mut().zip(lefts) {
                        for (sum, right) in sums.iter_mut().zip(rights) {
                            *sum = _mm512_dpbf16_ps(*sum, vector([left[pair]; SIDE]), right);
                        }
                    }
                }
            }
            // One store of a known size, so that the sums go there straight from their registers.
            let outs =
                tile.0[row..].first_chunk_mut::<ROWS>().expect("a tile has whole groups of rows");
            *outs = pulp::cast::<[[__m512; 2]; ROWS], _>(sums);
        }
    }
}
