//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "x86_64")]
use crate::bytes::{Avx2Bytes, Avx512Bytes};
use crate::bytes::{ByteKernel, Bytes};
#[cfg(target_arch = "x86_64")]
use crate::simd::Avx512;
#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
use crate::simd::{Kernel, Portable};

/// A kernel path that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isa(Path);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<half::bf16>, Avx512Bytes<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Bytes<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Bytes<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(Avx2Bytes<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Bytes<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable,
}

impl Isa {
    /// Every path that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let paths = [
            #[cfg(target_arch = "x86_64")]
            Avx512::<half::bf16>::detect()
                .zip(Avx512Bytes::detect())
                .map(|(simd, bytes)| Path::Avx512Bf16(simd, bytes)),
            #[cfg(target_arch = "x86_64")]
            Avx512Bytes::detect().map(Path::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512Bytes::detect().map(Path::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2Bytes::detect().map(Path::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2Bytes::detect().map(Path::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Path::Neon),
            Some(Path::Portable),
        ];
        paths.into_iter().flatten().map(Self).collect()
    }

    /// Those of [`Self::available`] that differ in how they multiply floats.
    pub fn available_for_floats() -> Vec<Self> {
        Self::available().into_iter().filter(|isa| !isa.name().ends_with("-vnni")).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(..) => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Path::Avx2Vnni(_) => "avx2-vnni",
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Path::Neon(_) => "neon",
            Path::Portable => "portable",
        }
    }

    #[inline]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(simd, _) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Vnni(bytes) => bytes.simd().run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(bytes) => bytes.simd().run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2Vnni(bytes) => bytes.simd().run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(bytes) => bytes.simd().run(kernel),
            #[cfg(target_arch = "aarch64")]
            Path::Neon(simd) => simd.run(kernel),
            Path::Portable => Portable.run(kernel),
        }
    }

    #[inline]
    pub(crate) fn run_on_bytes<K: ByteKernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(_, bytes) | Path::Avx512Vnni(bytes) => bytes.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(bytes) => bytes.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2Vnni(bytes) => bytes.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(bytes) => bytes.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Path::Neon(bytes) => bytes.run_on_bytes(kernel),
            Path::Portable => Portable.run_on_bytes(kernel),
        }
    }

    /// See [`Bytes::SHORT_SUMS`].
    pub(crate) fn has_short_sums(self) -> bool {
        struct Ask;
        impl ByteKernel for Ask {
            type Output = bool;

            #[inline(always)]
            fn run<B: Bytes>(self, _: B) -> bool {
                B::SHORT_SUMS
            }
        }
        self.run_on_bytes(Ask)
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A name that is not among this CPU's kernel paths.
#[derive(Debug)]
pub struct IsaError(String);

impl fmt::Display for IsaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
        write!(f, "this CPU has no `{}` kernels; choose from auto, {}", self.0, names.join(", "))
    }
}

impl std::error::Error for IsaError {}

impl FromStr for Isa {
    type Err = IsaError;

    /// Takes a path's name, or `auto` for the best one.
    fn from_str(name: &str) -> Result<Self, IsaError> {
        let found = Self::available().into_iter().find(|isa| name == "auto" || isa.name() == name);
        found.ok_or_else(|| IsaError(name.to_owned()))
    }
}
