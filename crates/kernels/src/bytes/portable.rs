//! Plain loops for any CPU. They multiply in 16 bits, which the compiler can vectorise on all of them.

use std::array::from_fn;

use bytemuck::cast;

use super::{ByteKernel, Bytes, Step};
use crate::simd::{LANES, Portable};

impl Portable {
    #[inline(never)]
    pub(crate) fn run_on_bytes<K: ByteKernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

type Halves = [i16; 2 * LANES];

impl Bytes for Portable {
    type Simd = Self;
    type Words = Step;
    const ROWS: usize = 2;
    const TWO_STRIPS: bool = false;
    const SHORT_SUMS: bool = true;
    const STREAMS: bool = false;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Step {
        [word; LANES]
    }

    #[inline(always)]
    fn load(self, from: &Step) -> Step {
        *from
    }

    #[inline(always)]
    fn store(self, to: &mut Step, a: Step) {
        *to = a;
    }

    #[inline(always)]
    fn and(self, a: Step, b: Step) -> Step {
        from_fn(|lane| a[lane] & b[lane])
    }

    #[inline(always)]
    fn or(self, a: Step, b: Step) -> Step {
        from_fn(|lane| a[lane] | b[lane])
    }

    #[inline(always)]
    fn add(self, a: Step, b: Step) -> Step {
        from_fn(|lane| a[lane].wrapping_add(b[lane]))
    }

    #[inline(always)]
    fn shift_left(self, a: Step, bits: u32) -> Step {
        from_fn(|lane| a[lane] << bits)
    }

    #[inline(always)]
    fn shift_right(self, a: Step, bits: u32) -> Step {
        from_fn(|lane| a[lane] >> bits)
    }

    /// Counts up through the table, since plain code has no instruction that looks bytes up.
    #[inline(always)]
    fn look_up(self, table: &[u8; 16], a: Step) -> Step {
        let mut bytes: [i8; 4 * LANES] = cast(a);
        for byte in &mut bytes {
            let rise =
                |entry: usize| if *byte >= entry as i8 { table[entry].wrapping_sub(table[entry - 1]) } else { 0 };
            *byte = (1..table.len()).map(rise).fold(table[0], u8::wrapping_add).cast_signed();
        }
        cast(bytes)
    }

    #[inline(always)]
    fn to_floats(self, a: Step) -> [f32; LANES] {
        from_fn(|lane| a[lane].cast_signed() as f32)
    }

    #[inline(always)]
    fn multiply_add<const WIDE: bool>(self, sums: Step, right: Step, left: Step) -> Step {
        let (right, left): (Halves, Halves) = (cast(right), cast(left));
        let mut halves: Halves = if WIDE { [0; 2 * LANES] } else { cast(sums) };
        for (half, (right, left)) in halves.iter_mut().zip(right.into_iter().zip(left)) {
            let low = (right & 0xff).wrapping_mul(left << 8 >> 8);
            let high = (right >> 8 & 0xff).wrapping_mul(left >> 8);
            *half = half.wrapping_add(low).wrapping_add(high);
        }
        if WIDE { self.add(sums, self.add_halves(cast(halves))) } else { cast(halves) }
    }

    #[inline(always)]
    fn add_halves(self, a: Step) -> Step {
        from_fn(|lane| ((a[lane].cast_signed() << 16 >> 16) + (a[lane].cast_signed() >> 16)).cast_unsigned())
    }
}
