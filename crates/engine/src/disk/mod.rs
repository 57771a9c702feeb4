//! KV blocks in a folder, which outlives the engine and which several engines can share. Nothing read from it is
//! trusted: a block that fails a check is deleted and computed again. See `docs/reference/kv-transfer.md`.

mod file;
mod names;
mod quota;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use kvloom_cache::BlockHash;

use self::file::Label;
use self::names::{BLOCK_EXTENSION, FOLDER_PREFIX, UNFINISHED_EXTENSION};
use self::quota::Quota;
use crate::format::KvFormat;
use crate::images::{Embeddings, ImageHash};
use crate::store::{Export, Import};

/// Its methods block.
pub struct DiskTier {
    folder: PathBuf,
    format: KvFormat,
    quota: Quota,
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("cannot use {} as --kv-cache-dir: {cause}", root.display())]
    Folder { root: PathBuf, cause: io::Error },
    #[error("--kv-cache-dir-size is {limit} bytes, but one block needs {need}")]
    TooSmall { limit: u64, need: u64 },
}

impl DiskTier {
    /// `limit` bounds the bytes of all models' blocks under `root`, and `block_bytes` is the size of the largest block.
    pub fn open(root: &Path, limit: u64, format: KvFormat, block_bytes: usize) -> Result<Self, DiskError> {
        let file_bytes = (file::HEADER_BYTES + block_bytes) as u64;
        if limit < file_bytes {
            return Err(DiskError::TooSmall { limit, need: file_bytes });
        }
        fs::create_dir_all(root).map_err(|cause| DiskError::Folder { root: root.into(), cause })?;
        let folder = root.join(format!("{FOLDER_PREFIX}{}.{format}", file::VERSION));
        Ok(Self { folder, format, quota: Quota::new(root.into(), limit) })
    }

    /// Whether there is a file for the block, sound or not.
    pub fn has(&self, hash: &BlockHash) -> bool {
        self.path(hash).is_file()
    }

    /// Fills `content`, which has the block's size. False if the file is absent or unsound, and then it is deleted.
    pub fn read(&self, hash: BlockHash, content: &mut [u8]) -> bool {
        let path = self.path(&hash);
        let Err(error) = file::read(&path, Label { format: &self.format, hash }, content) else { return true };
        if error.kind() != ErrorKind::NotFound {
            tracing::warn!("discarding {}: {error}", path.display());
            _ = fs::remove_file(path);
        }
        false
    }

    /// How many blocks of `bytes` bytes the folder may hold.
    pub fn capacity(&self, bytes: usize) -> u64 {
        self.quota.limit() / (file::HEADER_BYTES + bytes) as u64
    }

    /// Adds blocks to `import` up to the first that is absent or unsound. Returns how many.
    pub fn load(&self, import: &mut Import) -> usize {
        let (wanted, mut content) = (import.missing().len(), Vec::new());
        while let Some(&hash) = import.missing().first() {
            let path = self.path(&hash);
            content.resize(import.block_bytes(), 0);
            let read = file::read(&path, Label { format: &self.format, hash }, &mut content);
            match read.and_then(|()| import.add(&content).map_err(|_| io::Error::other("its values are not finite"))) {
                Ok(()) => continue,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    tracing::warn!("discarding {}: {error}", path.display());
                    // Those after it may be as bad, and would each cost another recompute to find out.
                    import.missing().iter().for_each(|hash| _ = fs::remove_file(self.path(hash)));
                }
            }
            break;
        }
        wanted - import.missing().len()
    }

    /// Stores as much of the start of a prompt as the limit allows, and marks it as just used. Returns how many blocks
    /// were new.
    pub fn save(&self, prompt: &Export) -> io::Result<usize> {
        let now = SystemTime::now();
        // Each block is older than the one before it, so tails are evicted before heads.
        let used_at = |index: usize| now - Duration::from_micros(index as u64);
        let mut room = self.quota.limit();
        let hashes = prompt.hashes().iter().enumerate().take_while(|&(index, _)| {
            room.checked_sub((file::HEADER_BYTES + prompt.block_bytes(index)) as u64).map(|left| room = left).is_some()
        });
        let touch = |index, hash| File::open(self.path(hash))?.set_modified(used_at(index));
        let absent: Vec<_> = hashes.filter(|&(index, hash)| touch(index, hash).is_err()).collect();
        let mut content = Vec::new();
        for &(index, &hash) in &absent {
            prompt.read(index, &mut content);
            self.write(hash, &content, used_at(index))?;
        }
        Ok(absent.len())
    }

    /// An image's embeddings, if a sound file has `bytes` bytes of them. They are stored and evicted as blocks are.
    pub fn load_image(&self, hash: ImageHash, bytes: usize) -> Option<Embeddings> {
        let (hash, mut content) = (BlockHash(hash), vec![0; bytes]);
        let read = file::read(&self.path(&hash), Label { format: &self.format, hash }, &mut content);
        read.ok().and_then(|()| Embeddings::from_bytes(&content))
    }

    /// Stores an image's embeddings unless they are there, sound, already. Marks them as just used.
    pub fn save_image(&self, hash: ImageHash, embeddings: &Embeddings) -> io::Result<()> {
        if self.load_image(hash, embeddings.byte_len()).is_some() {
            File::open(self.path(&BlockHash(hash)))?.set_modified(SystemTime::now())
        } else if (file::HEADER_BYTES + embeddings.byte_len()) as u64 > self.quota.limit() {
            Err(ErrorKind::QuotaExceeded.into())
        } else {
            self.write(BlockHash(hash), &embeddings.to_bytes(), SystemTime::now())
        }
    }

    /// Readers see the whole file or none.
    fn write(&self, hash: BlockHash, content: &[u8], used_at: SystemTime) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let unfinished = self.folder.join(format!("{:016x}.{UNFINISHED_EXTENSION}", fastrand::u64(..)));
        let bytes = (file::HEADER_BYTES + content.len()) as u64;
        let written = self.quota.create(&unfinished, bytes, used_at).and_then(|mut file| {
            file::write(&mut file, Label { format: &self.format, hash }, content)?;
            file.set_modified(used_at)?;
            fs::rename(&unfinished, self.path(&hash))
        });
        written.inspect_err(|_| _ = fs::remove_file(&unfinished))
    }

    fn path(&self, hash: &BlockHash) -> PathBuf {
        self.folder.join(hex::encode(hash.0)).with_extension(BLOCK_EXTENSION)
    }
}
