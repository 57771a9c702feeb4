//! Converted weights on disk, which a later start maps in place of converting them again.
//!
//! A file is a [`Header`], padded to [`HEADER_BYTES`], and then every packed matrix in the order of loading. It is named
//! for the checkpoint's files, so it is replaced when they change. It is only a cache: one of another version, of other
//! weights or with a wrong checksum is made anew.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use kvloom_kernels::{Matrix, Packer, Pool};
use xxhash_rust::xxh3::Xxh3;

use crate::digest::Digest;

const MAGIC: u64 = u64::from_le_bytes(*b"kvloom-w");
/// Any change to how matrices are converted, packed or ordered needs the next one.
const VERSION: u64 = 1;
const HEADER_BYTES: usize = 4096;
/// What one thread hashes at a time.
const PIECE_BYTES: usize = 1 << 20;

/// [`MAGIC`], [`VERSION`], [`Converted::origin`], [`Summary::digest`], and that xor [`Summary::checksum`], so that damage to
/// either shows. All are little-endian.
type Header = [u64; 5];

/// What a load learns from the matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Summary {
    /// Their part of the model's digest, which is taken before they are converted.
    pub(super) digest: u64,
    /// Of their packed bytes.
    pub(super) checksum: u64,
}

/// The place of one model's converted weights.
pub(super) struct Converted {
    pub(super) path: PathBuf,
    /// A hash of the settings, and of each file's length and time of change.
    origin: u64,
}

impl Converted {
    pub(super) fn locate(folder: &Path, files: &[PathBuf], settings: u64) -> io::Result<Self> {
        let (mut name, mut origin) = (Xxh3::new(), Xxh3::with_seed(settings));
        for file in files {
            let metadata = fs::metadata(file)?;
            name.update(fs::canonicalize(file)?.as_os_str().as_bytes());
            origin.update(bytemuck::bytes_of(&[metadata.len().cast_signed(), metadata.mtime(), metadata.mtime_nsec()]));
        }
        Ok(Self { path: folder.join(format!("{:016x}.int4", name.digest())), origin: origin.digest() })
    }

    /// `None` if there is no file of this version for these weights.
    pub(super) fn open(&self) -> Option<(Packer, Summary)> {
        let (file, mut header) = (File::open(&self.path).ok()?, Header::default());
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0).ok()?;
        let [MAGIC, VERSION, origin, digest, checksum] = header else { return None };
        Packer::stored(&file, HEADER_BYTES)
            .ok()
            .filter(|_| origin == self.origin)
            .map(|packer| (packer, Summary { digest, checksum: checksum ^ digest }))
    }

    /// The file appears whole or not at all, and a process that has the old one mapped keeps it.
    pub(super) fn write(&self, packer: &Packer, Summary { digest, checksum }: Summary) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytemuck::bytes_of::<Header>(&[MAGIC, VERSION, self.origin, digest, checksum ^ digest]))?;
        file.seek(SeekFrom::Start(HEADER_BYTES as u64))?;
        packer.packed().try_for_each(|bytes| file.write_all(bytes))?;
        file.persist(&self.path).map(drop).map_err(|error| error.error)
    }
}

/// Adds the matrix that was packed `index`th to a checksum. For a mapped one, that also brings its pages in.
pub(super) fn add_to_checksum(checksum: &Digest, pool: &mut Pool, index: u64, matrix: &Matrix) {
    let pieces: Vec<_> = matrix.bytes().chunks(PIECE_BYTES).collect();
    pool.run(pieces.len(), &|piece| checksum.add(bytemuck::bytes_of(&[index, piece as u64]), pieces[piece]));
}
