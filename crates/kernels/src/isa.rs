//! Choosing an instruction set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::simd::{Kernel, Portable};

/// A kernel path that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Isa(Path);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512<half::bf16>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<f32>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable,
}

impl Isa {
    /// Every path that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let paths = [
            #[cfg(target_arch = "x86_64")]
            Avx512::<half::bf16>::detect().map(Path::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            Avx512::<f32>::detect().map(Path::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Path::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Path::Neon),
            Some(Path::Portable),
        ];
        paths.into_iter().flatten().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(_) => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(_) => "avx512",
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
            Path::Avx512Bf16(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Path::Neon(simd) => simd.run(kernel),
            Path::Portable => Portable.run(kernel),
        }
    }

    /// For a kernel that multiplies bytes.
    #[inline]
    pub(crate) fn run_on_bytes<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(simd) => simd.run(kernel),
            // The two paths have the same operands.
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(simd) => simd
                .run_on_bytes(kernel)
                .unwrap_or_else(|kernel| Avx2::detect().expect("AVX-512 implies AVX2").run(kernel)),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Path::Neon(simd) => simd.run(kernel),
            Path::Portable => Portable.run(kernel),
        }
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
