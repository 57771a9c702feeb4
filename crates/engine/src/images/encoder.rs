//! An image encoder on its own thread, so that streams keep going while it works. It takes images in turn, and
//! encodes each once however many requests wait for it.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use kvloom_model::{VisionBackend, VisionConfig, VisionModel};
use tokio::sync::oneshot;

use super::cache::Cache;
use super::embeddings::{Embeddings, ImageHash};

/// An image that has not been decoded yet. It waits in this form, which is the smallest.
pub trait Picture: Send + Sync {
    /// Each tile, as [`VisionBackend::encode`] takes it, or what is wrong with the image.
    fn tiles(&self) -> Result<Box<dyn Iterator<Item = Vec<f32>>>, String>;
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    #[error("{0}")]
    BadImage(String),
    #[error("the image encoder failed")]
    Unavailable,
}

/// An encoder's state now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncoderStats {
    /// Images in the queue, and the one being encoded.
    pub waiting: usize,
    pub cache_bytes: u64,
    pub images_encoded: u64,
}

/// A handle to a running encoder and its cache. The thread stops when the last one is dropped.
#[derive(Clone)]
pub struct Encoder(Arc<Handle>);

struct Handle {
    model: Arc<VisionModel>,
    desk: Arc<Desk>,
}

struct Desk {
    state: Mutex<State>,
    changed: Condvar,
}

type Outcome = Result<Embeddings, EncodeError>;

struct State {
    queue: VecDeque<(ImageHash, Arc<dyn Picture>)>,
    /// Has an entry for each image in the queue, and for the one being encoded.
    waiters: HashMap<ImageHash, Vec<oneshot::Sender<Outcome>>>,
    cache: Cache,
    images_encoded: u64,
    closed: bool,
}

/// A wait for one image. When the last one is dropped, the encoder leaves the image at its next layer.
#[must_use]
pub struct Encoding(oneshot::Receiver<Outcome>);

impl Encoding {
    pub async fn finished(self) -> Outcome {
        self.0.await.unwrap_or(Err(EncodeError::Unavailable))
    }

    /// Not for async code.
    pub fn wait(self) -> Outcome {
        self.0.blocking_recv().unwrap_or(Err(EncodeError::Unavailable))
    }
}

impl Encoder {
    pub fn start(model: Arc<VisionModel>, threads: usize, cache_bytes: u64) -> io::Result<Self> {
        let backend = VisionBackend::new(model.clone(), threads)?;
        let (queue, waiters, cache) = (VecDeque::new(), HashMap::new(), Cache::new(cache_bytes));
        let state = Mutex::new(State { queue, waiters, cache, images_encoded: 0, closed: false });
        let desk = Arc::new(Desk { state, changed: Condvar::new() });
        let theirs = desk.clone();
        thread::Builder::new().name("kvloom-encoder".into()).spawn(move || theirs.run(backend))?;
        Ok(Self(Arc::new(Handle { model, desk })))
    }

    pub fn config(&self) -> &VisionConfig {
        self.0.model.config()
    }

    /// Belongs in every [`ImageHash`].
    pub fn digest(&self) -> u64 {
        self.0.model.digest()
    }

    pub fn stats(&self) -> EncoderStats {
        let state = self.0.desk.lock();
        let (waiting, cache_bytes) = (state.waiters.len(), state.cache.bytes());
        EncoderStats { waiting, cache_bytes, images_encoded: state.images_encoded }
    }

    /// Counts as a use.
    pub fn cached(&self, hash: &ImageHash) -> Option<Embeddings> {
        self.0.desk.lock().cache.get(hash)
    }

    /// Caches embeddings that were made elsewhere.
    pub fn adopt(&self, hash: ImageHash, embeddings: Embeddings) {
        self.0.desk.lock().cache.insert(hash, embeddings);
    }

    pub fn encode(&self, hash: ImageHash, picture: Arc<dyn Picture>) -> Encoding {
        let ((sender, receiver), mut state) = (oneshot::channel(), self.0.desk.lock());
        if let Some(embeddings) = state.cache.get(&hash) {
            _ = sender.send(Ok(embeddings));
        } else if let Some(waiters) = state.waiters.get_mut(&hash) {
            waiters.push(sender);
        } else {
            state.waiters.insert(hash, vec![sender]);
            state.queue.push_back((hash, picture));
            self.0.desk.changed.notify_one();
        }
        Encoding(receiver)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.desk.lock().closed = true;
        self.desk.changed.notify_one();
    }
}

impl Desk {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, mut backend: VisionBackend) {
        while let Some((hash, picture)) = self.next() {
            // Image decoders read strangers' bytes, and a panic in one must fail one image only.
            let outcome = catch_unwind(AssertUnwindSafe(|| self.encode(&mut backend, &hash, &*picture)));
            let Some(outcome) = outcome.unwrap_or(Some(Err(EncodeError::Unavailable))) else { continue };
            let mut state = self.lock();
            if let Ok(embeddings) = &outcome {
                state.images_encoded += 1;
                state.cache.insert(hash, embeddings.clone());
            }
            state.waiters.remove(&hash).into_iter().flatten().for_each(|waiter| _ = waiter.send(outcome.clone()));
        }
    }

    fn next(&self) -> Option<(ImageHash, Arc<dyn Picture>)> {
        let waited = self.changed.wait_while(self.lock(), |state| state.queue.is_empty() && !state.closed);
        waited.unwrap_or_else(PoisonError::into_inner).queue.pop_front()
    }

    /// `None` if the image was given up.
    fn encode(&self, backend: &mut VisionBackend, hash: &ImageHash, picture: &dyn Picture) -> Option<Outcome> {
        let wanted = || self.is_wanted(hash);
        let tiles = match wanted().then(|| picture.tiles())? {
            Ok(tiles) => tiles,
            Err(fault) => return Some(Err(EncodeError::BadImage(fault))),
        };
        let encoded = tiles.map(|tile| backend.encode(&tile, wanted)).collect::<Option<Vec<_>>>()?;
        Some(Ok(Embeddings(encoded.concat().into())))
    }

    /// Forgets an image that nobody waits for, so that the next request for it starts afresh.
    fn is_wanted(&self, hash: &ImageHash) -> bool {
        let waiters = &mut self.lock().waiters;
        let wanted = waiters[hash].iter().any(|waiter| !waiter.is_closed());
        if !wanted {
            waiters.remove(hash);
        }
        wanted
    }
}
