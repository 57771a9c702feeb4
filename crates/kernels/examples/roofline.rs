//! Measures this machine's limits and prints them as JSON: the arithmetic peak of each vector path, and the speed at
//! which a buffer of the given size can be read again and again.
//!
//! Usage: `roofline MEGABYTES [THREADS]`
#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Instant;

use kvloom_kernels::{Isa, Pool, Rows};

const REPEATS: usize = 25;
const ITERATIONS: usize = 2_000_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1).map(|argument| argument.parse::<usize>());
    let megabytes = arguments.next().ok_or("usage: roofline MEGABYTES [THREADS]")??;
    let threads = arguments.next().transpose()?.unwrap_or_else(Pool::default_threads);
    let mut pool = Pool::new(threads)?;

    let mut peaks = Vec::new();
    for isa in Isa::available() {
        if let Some((name, flops, burn)) = peak::of(isa) {
            let seconds = fastest(|| pool.run(threads, &|_| burn()));
            peaks.push(format!("\"{isa} {name}\": {:.1}", (flops * ITERATIONS * threads) as f64 / seconds / 1e9));
        }
    }

    const ROW: usize = 1 << 16;
    let count = megabytes * 1_000_000 / (ROW * size_of::<f32>());
    let mut rows = Rows::new(count, ROW)?;
    rows.for_each(&mut pool, count, 1, |_, row| row.fill(1.0));
    // Which way of reading suits the hardware's prefetchers depends on the CPU.
    let readers =
        [touch_each_line, read_all].map(|read| fastest(|| rows.for_each(&mut pool, count, 1, |_, row| read(row))));
    let seconds = readers[0].min(readers[1]);
    let bandwidth = (count * ROW * size_of::<f32>()) as f64 / seconds / 1e9;
    println!("{{\"threads\": {threads}, \"gflops\": {{{}}}, \"read_gb_per_s\": {bandwidth:.1}}}", peaks.join(", "));
    Ok(())
}

fn fastest(mut work: impl FnMut()) -> f64 {
    let timed = |_| {
        let began = Instant::now();
        work();
        began.elapsed().as_secs_f64()
    };
    (0..REPEATS).map(timed).fold(f64::INFINITY, f64::min)
}

fn read_all(row: &[f32]) {
    black_box(row.iter().fold(0, |bits, float| bits ^ float.to_bits()));
}

fn touch_each_line(row: &[f32]) {
    black_box(row.as_chunks::<16>().0.iter().fold(0, |bits, line| bits ^ line[0].to_bits()));
}

#[cfg(target_arch = "x86_64")]
mod peak {
    use std::arch::asm;

    use super::{ITERATIONS, Isa};

    /// Repeats an instruction on 14 independent accumulators.
    macro_rules! burn {
        ($instruction:literal, $register:literal) => {
            // SAFETY: `Isa` has shown that the CPU has the instruction, and all registers used are declared.
            || unsafe {
                asm!(
                    "vzeroall",
                    "2:",
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13",
                    concat!($instruction, " ", $register, "\\n, ", $register, "14, ", $register, "15"),
                    ".endr",
                    "dec rax",
                    "jnz 2b",
                    "vzeroupper",
                    inout("rax") ITERATIONS => _,
                    clobber_abi("sysv64"),
                );
            }
        };
    }

    /// What is multiplied, the operations in one iteration, and the loop.
    pub(crate) fn of(isa: Isa) -> Option<(&'static str, usize, fn())> {
        match isa.name() {
            "avx512-bf16" => Some(("bf16", 14 * 64, burn!("vdpbf16ps", "zmm"))),
            "avx512-vnni" => Some(("int8", 14 * 128, burn!("vpdpbusd", "zmm"))),
            "avx512" => Some(("f32", 14 * 32, burn!("vfmadd231ps", "zmm"))),
            "avx2" => Some(("f32", 14 * 16, burn!("vfmadd231ps", "ymm"))),
            _ => None,
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod peak {
    pub(crate) fn of(_: super::Isa) -> Option<(&'static str, usize, fn())> {
        None
    }
}
