//! An embedding or reranking model on its own thread, batching the inputs of all requests.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use kvloom_model::{PoolingBackend, PoolingInput, PoolingModel};
use tokio::sync::oneshot;

use crate::cores::Cores;
use crate::request::SubmitError;

/// A handle to a running model. It stops when the last one is dropped.
#[derive(Clone)]
pub struct Pooler {
    jobs: mpsc::Sender<Job>,
    thread: Arc<thread::JoinHandle<()>>,
}

struct Job {
    waiting: VecDeque<PoolingInput>,
    outputs: Vec<Vec<f32>>,
    reply: oneshot::Sender<Vec<Vec<f32>>>,
}

impl Pooler {
    pub fn start(model: Arc<PoolingModel>, threads: usize, cores: Cores) -> io::Result<Self> {
        let (backend, (sender, arrivals)) = (PoolingBackend::new(model, threads)?, mpsc::channel());
        let thread =
            thread::Builder::new().name("kvloom-pooler".into()).spawn(move || run(backend, &arrivals, &cores))?;
        Ok(Self { jobs: sender, thread: Arc::new(thread) })
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    /// A vector for each input, in order. Dropping the future stops the work at the next pass.
    pub async fn pool(&self, inputs: Vec<PoolingInput>) -> Result<Vec<Vec<f32>>, SubmitError> {
        let (reply, outputs) = oneshot::channel();
        let job = Job { outputs: Vec::with_capacity(inputs.len()), waiting: inputs.into(), reply };
        self.jobs.send(job).map_err(|_| SubmitError::Stopped)?;
        outputs.await.map_err(|_| SubmitError::Stopped)
    }
}

/// Jobs fill each pass in order, and one that is left unfinished goes to the back, so a query never waits for a corpus.
fn run(mut backend: PoolingBackend, arrivals: &mpsc::Receiver<Job>, cores: &Cores) {
    let (mut line, mut unfinished) = (VecDeque::new(), Vec::new());
    loop {
        if line.is_empty() && unfinished.is_empty() {
            let Ok(job) = arrivals.recv() else { return };
            line.push_back(job);
        }
        let _turn = cores.take();
        line.extend(arrivals.try_iter().chain(unfinished.drain(..)));
        line.retain(|job| !job.reply.is_closed());
        let (mut batch, mut served) = (Vec::new(), Vec::new());
        while let Some(mut job) =
            line.pop_front_if(|job| job.waiting.front().is_none_or(|next| PoolingBackend::has_room(&batch, next)))
        {
            let first = batch.len();
            while let Some(input) = job.waiting.pop_front_if(|next| PoolingBackend::has_room(&batch, next)) {
                batch.push(input);
            }
            served.push((job, batch.len() - first));
        }
        let mut outputs = if batch.is_empty() { Vec::new() } else { backend.forward(&batch) }.into_iter();
        for (mut job, count) in served {
            job.outputs.extend(outputs.by_ref().take(count));
            if job.waiting.is_empty() {
                _ = job.reply.send(job.outputs);
            } else {
                unfinished.push(job);
            }
        }
    }
}
