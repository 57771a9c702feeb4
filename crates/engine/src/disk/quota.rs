//! Keeping a folder under its limit, however many processes write to it.
//!
//! A ledger file, under a lock, holds an upper bound of the bytes in use. A writer adds to it before it writes, so a
//! crash can only make it too high. Whoever would take it past the limit counts the files anew and evicts.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::names::{BLOCK_EXTENSION, FOLDER_PREFIX, UNFINISHED_EXTENSION};

const LEDGER: &str = "kvloom-usage";
const LEDGER_DIGITS: usize = 20;
/// An eviction frees this fraction of the limit, so that counting is rare.
const HEADROOM: u64 = 8;

pub(super) struct Quota {
    root: PathBuf,
    limit: u64,
    /// Anything may have happened to the folder before this process came, so its first write counts.
    counted: AtomicBool,
}

impl Quota {
    pub(super) fn new(root: PathBuf, limit: u64) -> Self {
        Self { root, limit, counted: AtomicBool::new(false) }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    /// Makes a file of `bytes` bytes, at most the limit. To find room it evicts files last used before `used_at`.
    pub(super) fn create(&self, path: &Path, bytes: u64, used_at: SystemTime) -> io::Result<File> {
        let ledger =
            File::options().read(true).write(true).create(true).truncate(false).open(self.root.join(LEDGER))?;
        ledger.lock()?;
        let recorded = io::read_to_string((&ledger).take(LEDGER_DIGITS as u64)).ok().and_then(|text| text.parse().ok());
        let used = match recorded.filter(|_| self.counted.swap(true, Relaxed)) {
            Some(used) if used <= self.limit - bytes => used,
            _ => self.evict(self.limit - bytes, used_at)?,
        };
        ledger.write_all_at(format!("{:0LEDGER_DIGITS$}", used + bytes).as_bytes(), 0)?;
        let file = File::create_new(path)?;
        file.set_len(bytes)?;
        Ok(file)
    }

    /// Brings the bytes in use to `most` or fewer, and returns them.
    fn evict(&self, most: u64, used_at: SystemTime) -> io::Result<u64> {
        let mut files = self.files()?;
        let mut used: u64 = files.iter().map(|(_, bytes, _)| bytes).sum();
        if used > most {
            files.sort_unstable();
            for (modified, bytes, path) in files {
                // Headroom is not worth the start of the very prompt that is being stored.
                let goal = if modified < used_at { most.saturating_sub(self.limit / HEADROOM) } else { most };
                if used > goal && fs::remove_file(path).is_ok() {
                    used -= bytes;
                }
            }
        }
        if used > most { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(used) }
    }

    /// The time of use, size and path of every model's files.
    fn files(&self) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
        let is_ours = |entry: &DirEntry| entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX);
        let folders = fs::read_dir(&self.root)?.flatten().filter(is_ours);
        let entries = folders.filter_map(|folder| fs::read_dir(folder.path()).ok()).flatten().flatten();
        let describe = |entry: DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            path.extension().filter(|&extension| extension == BLOCK_EXTENSION || extension == UNFINISHED_EXTENSION)?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        Ok(entries.filter_map(describe).collect())
    }
}
