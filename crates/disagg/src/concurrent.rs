//! Both legs at once, for workers that meet each other half way: neither may answer until the other has been asked.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use axum_core::body::Body;
use axum_core::response::Response;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvloom_api::{Reuse, sse};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::prefill::{self, Legs};
use crate::usage::UsageRewriter;
use crate::{Failure, Link, Retries, SendError, reply};

/// How long a usage waits for the prefill worker's figure. Real workers answer before decoding ends.
const USAGE_TIMEOUT: Duration = Duration::from_millis(250);
/// A stream that is silent this long after its prefill leg failed is waiting for KV that cannot come.
const STALL: Duration = Duration::from_secs(2);
/// How long a prefill leg may go on after the client has had its whole reply.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Running,
    Answered(Reuse),
    Failed,
}

impl Legs {
    /// Sends both legs together. The reply is held until its first byte, so that an earlier failure of the prefill leg
    /// can take its place.
    pub(crate) async fn concurrently(self, prefiller: Arc<dyn Link>, decoder: &dyn Link) -> Result<Response, Failure> {
        let (report, progress) = watch::channel(Progress::Running);
        // Dropping the task cancels the leg.
        let mut task = JoinSet::from_iter([async move {
            let outcome = prefill::run(prefiller, self.prefill, Retries::default()).await;
            report.send_replace(outcome.as_ref().map_or(Progress::Failed, |answer| Progress::Answered(answer.reuse())));
            outcome.map(drop)
        }]);
        let rewriter = UsageRewriter::awaiting(self.decode.api, reuse(progress.clone()));
        let decoding = async { rewriter.apply(begun(reply::decode(decoder, &self.decode).await?).await?).await };
        let mut reply = tokio::select! {
            biased;
            Some(Ok(Err(failure))) = task.join_next() => return Err(failure.into()),
            reply = decoding => reply?,
        };
        if sse::is_stream(reply.headers()) {
            reply = reply.map(|body| cut_if_stranded(body, progress));
        }
        Ok(reply::on_completion(reply, || _ = tokio::spawn(timeout(LINGER, task.join_all()))))
    }
}

async fn reuse(mut progress: watch::Receiver<Progress>) -> Reuse {
    _ = timeout(USAGE_TIMEOUT, progress.wait_for(|&progress| progress != Progress::Running)).await;
    match *progress.borrow() {
        Progress::Answered(reuse) => reuse,
        Progress::Running | Progress::Failed => Reuse::default(),
    }
}

/// Waits for the first byte of the body. A worker sends a stream's headers before it has any KV.
async fn begun(reply: Response) -> Result<Response, Failure> {
    let (head, body) = reply.into_parts();
    let mut chunks = body.into_data_stream().try_skip_while(|chunk| std::future::ready(Ok(chunk.is_empty()))).fuse();
    let first = chunks.try_next().await.map_err(|error| SendError::Failed(error.to_string()))?;
    Ok(Response::from_parts(head, reply::rejoin(first.into_iter().collect(), chunks)))
}

/// Breaks off a stream that stays silent after its prefill leg has failed. Some APIs open a stream before KV has come.
fn cut_if_stranded(body: Body, progress: watch::Receiver<Progress>) -> Body {
    let start = (body.into_data_stream(), progress);
    Body::from_stream(stream::try_unfold(start, async |(mut chunks, mut progress)| {
        let stranded = async {
            if progress.wait_for(|&progress| progress == Progress::Failed).await.is_err() {
                pending::<()>().await;
            }
            sleep(STALL).await;
        };
        let chunk = tokio::select! {
            chunk = chunks.try_next() => chunk?,
            () = stranded => return Err(axum_core::Error::new("the prefill worker failed")),
        };
        Ok(chunk.map(|chunk| (chunk, (chunks, progress))))
    }))
}
