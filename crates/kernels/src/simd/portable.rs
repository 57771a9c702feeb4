//! Plain loops for any CPU, left to the compiler to vectorise.

use std::array::from_fn;

use super::{EXP2_FLOOR, Kernel, LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Portable {
    #[inline(never)]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

type Vector = [f32; LANES];

macro_rules! binary {
    ($($name:ident = $operation:expr),*) => {$(
        #[inline(always)]
        fn $name(self, a: Vector, b: Vector) -> Vector {
            from_fn(|lane| $operation(a[lane], b[lane]))
        }
    )*};
}

impl Simd for Portable {
    type Vector = Vector;
    type Operand = f32;
    const ROWS: usize = 1;

    binary!(add = std::ops::Add::add, sub = std::ops::Sub::sub, mul = std::ops::Mul::mul, div = std::ops::Div::div);
    binary!(max = f32::max, min = f32::min);

    #[inline(always)]
    fn splat(self, x: f32) -> Vector {
        [x; LANES]
    }

    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn sum(self, a: Vector) -> f32 {
        a.into_iter().sum()
    }

    #[inline(always)]
    fn largest(self, a: Vector) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn fraction(self, x: Vector) -> Vector {
        x.map(|x| x - x.floor())
    }

    #[inline(always)]
    fn scale(self, a: Vector, x: Vector) -> Vector {
        let power = |x: f32| f32::from_bits(((x.floor() as i32 + 127) as u32) << 23);
        from_fn(|lane| if x[lane] > EXP2_FLOOR { a[lane] * power(x[lane]) } else { 0.0 })
    }

    #[inline(always)]
    fn swap<const DISTANCE: usize>(self, a: Vector) -> Vector {
        from_fn(|lane| a[lane ^ DISTANCE])
    }

    #[inline(always)]
    fn load(self, from: &Vector) -> Vector {
        *from
    }

    #[inline(always)]
    fn store(self, to: &mut Vector, a: Vector) {
        *to = a;
    }

    #[inline(always)]
    unsafe fn store_operands(self, to: *mut f32, a: Vector) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Vector>().write(a) }
    }

    #[inline(always)]
    unsafe fn dot<const R: usize>(
        self,
        sums: &mut [[Vector; 2]; R],
        left: *const f32,
        stride: usize,
        right: [*const u32; 2],
    ) {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (sums, right) in sums.iter_mut().zip(right) {
                // SAFETY: the caller's promise.
                let ([first, second], pairs) =
                    unsafe { (*left.add(row * stride).cast::<[f32; 2]>(), &*right.cast::<[u32; LANES]>()) };
                for (sum, pair) in sums.iter_mut().zip(pairs) {
                    *sum += first * f32::from_bits(pair << 16) + second * f32::from_bits(pair & 0xffff_0000);
                }
            }
        }
    }

    #[inline(always)]
    fn select_above(self, a: Vector, b: Vector, then: Vector, otherwise: Vector) -> Vector {
        from_fn(|lane| if a[lane] > b[lane] { then[lane] } else { otherwise[lane] })
    }
}
