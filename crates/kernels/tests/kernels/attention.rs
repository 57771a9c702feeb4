use fastrand::Rng;
use kvloom_kernels::{
    Cpu, Growth, Heads, KvCache, KvElement, KvShape, Operands, Queries, Rotary, Rotations, Slot, reference,
};

use crate::{assert_close, float_cpus as cpus, random, rows_of, unpack};

const LAYER: usize = 1;

/// One sequence's queries, keys and values, with its blocks scattered over a cache.
struct Case {
    shape: KvShape,
    heads: usize,
    window: usize,
    sinks: Option<Vec<f32>>,
    frequencies: Vec<f32>,
    qkv: Vec<Vec<f32>>,
    blocks: Vec<u32>,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let head_dim = [16, 64, 80, 128, 512][seed as usize % 5];
        let element = [KvElement::Bf16, KvElement::F16, KvElement::Int8][(seed + seed / 3) as usize % 3];
        let shape = KvShape { element, layers: 2, heads: rng.usize(1..3), head_dim, block_size: 16 * rng.usize(1..4) };
        let (heads, tokens) = (shape.heads * rng.usize(1..6), rng.usize(257..600));
        let mut blocks: Vec<u32> = (0..tokens.div_ceil(shape.block_size) as u32).collect();
        rng.shuffle(&mut blocks);
        let qkv = (0..tokens).map(|_| random(&mut rng, (heads + 2 * shape.heads) * head_dim, 2.0)).collect();
        Self {
            shape,
            heads,
            window: if seed < 4 { usize::MAX } else { [20, 1, 300, 256, 97, 33][seed as usize % 6] },
            sinks: (seed % 3 == 2).then(|| random(&mut rng, heads, 6.0)),
            frequencies: (0..head_dim / 2).map(|pair| 0.8_f32.powi(pair as i32)).collect(),
            qkv,
            blocks,
        }
    }

    fn cache(&self) -> KvCache {
        KvCache::new(self.shape, self.blocks.len(), Growth::Grows).unwrap()
    }

    fn heads(&self) -> Heads {
        Heads { window: self.window, sinks: self.sinks.clone(), ..Heads::new(self.heads, self.shape.head_dim) }
    }

    fn all(&self) -> Vec<u32> {
        (0..self.qkv.len() as u32).collect()
    }

    /// Stores the tokens at `positions` and returns their attention.
    fn run(&self, cpu: &mut Cpu, kv: &mut KvCache, positions: &[u32]) -> Vec<Vec<f32>> {
        let (size, width) = (self.shape.block_size, self.heads * self.shape.head_dim);
        let at = || positions.iter().map(|&position| position as usize);
        let slots: Vec<_> = at().map(|at| Slot { block: self.blocks[at / size], offset: at % size }).collect();
        let mut rows = rows_of(&at().map(|at| self.qkv[at].clone()).collect::<Vec<_>>());
        let mut rotations = Rotations::new(Rotary::new(self.frequencies.clone()));
        rotations.set_positions(positions.iter().copied());
        cpu.rotate_and_store(&mut rows, &self.heads(), &rotations, Some(&slots), kv, LAYER);
        let mut out = Operands::new(positions.len(), width).unwrap();
        // Reading a block behind the window would panic.
        let mut blocks = self.blocks.clone();
        blocks[..(positions[0] as usize + 1).saturating_sub(self.window) / size].fill(u32::MAX);
        cpu.attention(&rows, &self.heads(), &[Queries { positions, blocks: &blocks }], kv, LAYER, &mut out);
        unpack(cpu, &out, positions.len(), width)
    }

    fn expected(&self, position: usize) -> Vec<f32> {
        let dim = self.shape.head_dim;
        let raw = |at: usize, head: usize| self.qkv[at][head * dim..][..dim].to_vec();
        let rotated = |at: usize, head: usize| reference::rotate(&raw(at, head), at as u32, &self.frequencies);
        let attend = |head: usize| {
            let key_head = self.heads + head / (self.heads / self.shape.heads);
            let seen = (position + 1).saturating_sub(self.window)..=position;
            let keys: Vec<_> = seen.clone().map(|at| rotated(at, key_head)).collect();
            let values: Vec<_> = seen.map(|at| raw(at, key_head + self.shape.heads)).collect();
            let sink = self.sinks.as_ref().map(|sinks| sinks[head]);
            reference::attention(&rotated(position, head), &keys, &values, sink)
        };
        (0..self.heads).flat_map(attend).collect()
    }
}

#[test]
fn attention_matches_the_reference() {
    for case in (0..10).map(Case::new) {
        let expected =
            [0, 1, 15, 16, 37, 255, 256, case.qkv.len() - 1].map(|position| (position, case.expected(position)));
        for mut cpu in cpus(2) {
            let found = case.run(&mut cpu, &mut case.cache(), &case.all());
            let limit = if case.shape.element == KvElement::Int8 { 0.04 } else { 0.02 };
            expected.iter().for_each(|(position, expected)| assert_close(cpu.isa, &found[*position], expected, limit));
        }
    }
}

#[test]
fn a_query_has_the_same_bits_however_the_sequence_is_cut_and_whatever_its_blocks_held() {
    for seed in 0..9 {
        let (case, mut rng) = (Case::new(seed), Rng::with_seed(seed));
        let mut litter = Case::new(seed);
        litter.qkv.iter_mut().flatten().for_each(|x| *x = [f32::NAN, f32::INFINITY, -1e30][rng.usize(..3)]);
        for (mut whole, mut cut) in cpus(1).zip(cpus(3)) {
            let expected = case.run(&mut whole, &mut case.cache(), &case.all());

            let (mut kv, mut found) = (case.cache(), Vec::new());
            litter.run(&mut cut, &mut kv, &case.all());
            while found.len() < expected.len() {
                let end = expected.len().min(found.len() + [1, 2, 7, 90][rng.usize(..4)]);
                found.extend(case.run(&mut cut, &mut kv, &case.all()[found.len()..end]));
            }
            assert!(found == expected, "{} differs in chunks, seed {seed}", cut.isa);

            let sparse: Vec<u32> = case.all().into_iter().filter(|_| rng.u8(..40) == 0).collect();
            let expected: Vec<_> = sparse.iter().map(|&position| expected[position as usize].clone()).collect();
            assert!(case.run(&mut cut, &mut kv, &sparse) == expected, "{} differs when sparse, seed {seed}", cut.isa);
        }
    }
}

#[test]
fn sequences_with_common_prefixes_have_the_same_bits_together_as_alone() {
    for (mut cpu, seed) in (0..8).flat_map(|seed| cpus(1).map(move |cpu| (cpu, seed))) {
        let (case, mut rng) = (Case::new(seed), Rng::with_seed(seed));
        let mut kv = case.cache();
        case.run(&mut cpu, &mut kv, &case.all());
        let (tokens, width) = (case.qkv.len() as u32, case.heads * case.shape.head_dim);
        let sequence = |_| {
            let (mut blocks, first) = (case.blocks.clone(), rng.u32(250..tokens));
            rng.shuffle(&mut blocks[rng.clone().usize(case.blocks.len() / 2..case.blocks.len())..]);
            let positions: Vec<_> = (first..tokens).take(rng.usize(..4)).collect();
            (blocks, positions)
        };
        let sequences: Vec<_> = (0..40).map(sequence).collect();
        let batch: Vec<_> = sequences.iter().map(|(blocks, positions)| Queries { positions, blocks }).collect();
        let mut attend = |batch: &[Queries<'_>]| {
            let positions = batch.iter().flat_map(|sequence| sequence.positions);
            let rows: Vec<_> = positions.map(|&position| case.qkv[position as usize].clone()).collect();
            if rows.is_empty() {
                return rows;
            }
            let mut out = Operands::new(rows.len(), width).unwrap();
            cpu.attention(&rows_of(&rows), &case.heads(), batch, &kv, LAYER, &mut out);
            unpack(&mut cpu, &out, rows.len(), width)
        };
        let alone: Vec<_> = batch.chunks(1).flat_map(&mut attend).collect();
        assert!(attend(&batch) == alone, "seed {seed}");
    }
}

/// Stored and transferred blocks are these bytes, so a change here needs a new version of their formats.
#[test]
fn a_block_has_its_documented_layout_and_takes_only_finite_values() {
    let shape = KvShape { element: KvElement::Bf16, layers: 2, heads: 1, head_dim: 64, block_size: 32 };
    let (kv, mut rotations) =
        (KvCache::new(shape, 2, Growth::Grows).unwrap(), Rotations::new(Rotary::new(vec![0.0; 32])));
    rotations.set_positions([0].into_iter());
    let mut qkv = vec![0.0; 3 * 64];
    (qkv[64 + 5], qkv[128 + 37]) = (1.0, 2.0);
    let slots = [Slot { block: 1, offset: 19 }];
    cpus(1).next().unwrap().rotate_and_store(
        &mut rows_of(&[qkv]),
        &Heads::new(1, 64),
        &rotations,
        Some(&slots),
        &kv,
        LAYER,
    );

    let mut bytes = vec![0; shape.content_bytes()];
    kv.read_block(1, &mut bytes);
    let elements = bytes.as_chunks().0.iter().map(|&bits| u16::from_le_bytes(bits)).enumerate();
    let page = 3 * 2048;
    let (key, value) = (page + 2 * 32 + 3 * 2 + 1, page + 1024 + 512 + 64 + 5 * 2 + 1);
    assert_eq!(elements.filter(|&(_, bits)| bits != 0).collect::<Vec<_>>(), [(key, 0x3f80), (value, 0x4000)]);
    assert!(kv.write_block(0, &bytes).is_ok());
    bytes[2 * key + 1] = 0x7f;
    assert!(kv.write_block(0, &bytes).is_err());
}

/// As for the block above.
#[test]
fn an_int8_block_has_its_documented_layout_and_takes_only_finite_scales() {
    let shape = KvShape { element: KvElement::Int8, layers: 2, heads: 1, head_dim: 64, block_size: 16 };
    let (kv, mut rotations) = (KvCache::new(shape, 1, Growth::Grows).unwrap(), Rotations::new(Rotary::new(Vec::new())));
    rotations.set_positions([0].into_iter());
    // The Hadamard matrix gathers an even key into its first dimension.
    let mut qkv = [vec![0.0; 64], vec![127.0 / 8.0; 64], vec![0.0; 64]].concat();
    qkv[128 + 37] = -254.0;
    let (mut rows, slots) = (rows_of(&[qkv]), [Slot { block: 0, offset: 3 }]);
    cpus(1).next().unwrap().rotate_and_store(&mut rows, &Heads::new(1, 64), &rotations, Some(&slots), &kv, LAYER);

    let mut bytes = vec![0; shape.content_bytes()];
    kv.read_block(0, &mut bytes);
    let written: Vec<_> = bytes[2112..].iter().copied().enumerate().filter(|&(_, byte)| byte != 0).collect();
    assert_eq!(written, [(3, 127), (1024 + 512 + 64 + 16 + 5, 0x81), (2054, 0x80), (2055, 0x3f), (2087, 0x40)]);
    bytes[..2048].fill(0xff);
    assert!(kv.write_block(0, &bytes).is_ok());
    bytes[2112 + 2055] = 0x7f;
    assert!(kv.write_block(0, &bytes).is_err());
}
