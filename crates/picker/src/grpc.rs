//! A gRPC server over hyper's HTTP/2: length-prefixed messages both ways, and a status in the trailers.

use std::convert::Infallible;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::graceful::Watcher;
use kvloom_net::{ServerTls, Timeouts, accept};
use prost::Message;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

/// A flag for compression, and a length.
const PREFIX_BYTES: usize = 5;
/// Messages that may wait for a slow reader.
const BACKLOG: usize = 16;
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
const FRAME_BYTES: u32 = 1 << 16;
/// Envoy puts all of a worker thread's requests on one connection, and resets the stream of each that ends.
const MAX_STREAMS: u32 = 100_000;

#[derive(Debug)]
pub(crate) struct Status {
    code: u8,
    /// The code's name in Go.
    pub name: &'static str,
    message: &'static str,
}

impl Status {
    pub(crate) const OK: Self = Self { code: 0, name: "OK", message: "" };
    const CANCELLED: Self = Self { code: 1, name: "Canceled", message: "the peer has gone" };
    const TOO_LARGE: Self = Self { code: 8, name: "ResourceExhausted", message: "a message is larger than the limit" };
    const MALFORMED: Self = Self { code: 13, name: "Internal", message: "a message is malformed" };

    pub(crate) fn unimplemented() -> Self {
        Self { code: 12, name: "Unimplemented", message: "no such method, or the message is compressed" }
    }
}

pub(crate) struct Call {
    pub path: String,
    pub inbound: Inbound,
    pub outbound: Outbound,
}

pub(crate) struct Inbound {
    body: Incoming,
    buffer: BytesMut,
    limit: usize,
}

impl Inbound {
    /// `None` once the peer has sent its last. Safe to cancel.
    pub(crate) async fn next<M: Message + Default>(&mut self) -> Result<Option<M>, Status> {
        loop {
            if let Some(mut prefix) = self.buffer.get(..PREFIX_BYTES) {
                let (is_compressed, length) = (prefix.get_u8() != 0, prefix.get_u32() as usize);
                if is_compressed || length > self.limit {
                    return Err(if is_compressed { Status::unimplemented() } else { Status::TOO_LARGE });
                }
                if self.buffer.len() >= PREFIX_BYTES + length {
                    let message = self.buffer.split_to(PREFIX_BYTES + length).freeze().slice(PREFIX_BYTES..);
                    return M::decode(message).map(Some).map_err(|_| Status::MALFORMED);
                }
                self.buffer.reserve(PREFIX_BYTES + length - self.buffer.len());
            }
            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data)),
                Some(Err(_)) => return Err(Status::CANCELLED),
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(Status::MALFORMED),
            }
        }
    }
}

pub(crate) struct Outbound {
    frames: mpsc::Sender<Frame<Bytes>>,
    limit: usize,
}

impl Outbound {
    pub(crate) async fn send(&self, message: impl Message) -> Result<(), Status> {
        let length = message.encoded_len();
        let prefix = u32::try_from(length).ok().filter(|_| length <= self.limit).ok_or(Status::TOO_LARGE)?;
        let mut framed = Vec::with_capacity(PREFIX_BYTES + length);
        framed.put_u8(0);
        framed.put_u32(prefix);
        message.encode(&mut framed).map_err(|_| Status::TOO_LARGE)?;
        self.frames.send(Frame::data(framed.into())).await.map_err(|_| Status::CANCELLED)
    }

    /// Resolves when the peer has reset the stream.
    pub(crate) async fn cancelled(&self) -> Status {
        self.frames.closed().await;
        Status::CANCELLED
    }
}

/// `limits` are of a message in, and of one out. Each call is answered in a task of its own.
pub(crate) async fn serve<F: Future<Output = Result<(), Status>> + Send + 'static>(
    listener: TcpListener,
    tls: Option<ServerTls>,
    limits: (usize, usize),
    timeouts: Timeouts,
    answer: impl Fn(Call) -> F + Clone + Send + 'static,
    stop: impl Future<Output = ()>,
) {
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new()).keep_alive_interval(timeouts.idle).max_frame_size(FRAME_BYTES);
    http.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    http.max_concurrent_streams(MAX_STREAMS).max_pending_accept_reset_streams(MAX_STREAMS as usize);
    let serve = async move |stream, _, watcher: Watcher| {
        let service =
            service_fn(move |request| std::future::ready(Ok::<_, Infallible>(open(request, limits, &answer))));
        _ = watcher.watch(http.serve_connection(TokioIo::new(stream), service)).await;
    };
    accept(listener, tls, timeouts, stop, serve).await;
}

fn open<F: Future<Output = Result<(), Status>> + Send + 'static>(
    request: Request<Incoming>,
    (receive_limit, send_limit): (usize, usize),
    answer: &impl Fn(Call) -> F,
) -> Response<axum::body::Body> {
    let (frames, mut sent) = mpsc::channel(BACKLOG);
    let answered = answer(Call {
        path: request.uri().path().to_owned(),
        inbound: Inbound { body: request.into_body(), buffer: BytesMut::new(), limit: receive_limit },
        outbound: Outbound { frames: frames.clone(), limit: send_limit },
    });
    tokio::spawn(async move {
        let Status { code, message, .. } = answered.await.err().unwrap_or(Status::OK);
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", u16::from(code).into());
        trailers.insert("grpc-message", HeaderValue::from_static(message));
        _ = frames.send(Frame::trailers(trailers)).await;
    });
    let body = futures_util::stream::poll_fn(move |cx| sent.poll_recv(cx).map(|frame| frame.map(Ok::<_, Infallible>)));
    let mut response = Response::new(axum::body::Body::new(StreamBody::new(body)));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}
