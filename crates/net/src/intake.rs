//! The one way by which a client's body enters a proxy, whatever the face and the route.

use axum::body::Body;
use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use kvloom_api::{
    ApiError, BodyBudget, BodyBuffer, Reservation, read_body, remove_transfer_headers, without_transfer_params,
};

/// The limits on one proxy's request bodies.
#[derive(Clone, Debug)]
pub struct Intake {
    max_body_size: usize,
    budget: BodyBudget,
}

/// Who a request comes from, as far as the proxy's configuration tells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Client,
    /// A coordinator's legs carry the transfer parameters of workers. It has already removed the client's.
    Coordinator,
}

impl Intake {
    pub fn new(max_body_size: usize, max_total_body_size: usize) -> Self {
        Self { max_body_size, budget: BodyBudget::new(max_total_body_size) }
    }

    /// The body, decoded, counted against the budget and fit to send to a worker.
    pub async fn read(&self, head: &mut Parts, body: Body, sender: Sender) -> Result<Bytes, ApiError> {
        let body = read_body(head, body, self.max_body_size, &self.budget).await?;
        admit(&mut head.headers, body, sender)
    }

    /// A buffer for a body that comes in a protocol's own messages. [`Self::finish`] takes it when it is whole.
    pub fn buffer(&self) -> BodyBuffer {
        BodyBuffer::new(self.max_body_size, &self.budget)
    }

    /// For bytes that a proxy adds to a body, such as downloaded media.
    pub fn reservation(&self) -> Reservation {
        Reservation::new(self.max_body_size, &self.budget)
    }

    /// As [`Self::read`], for the body in a [`Self::buffer`].
    pub async fn finish(headers: &mut HeaderMap, body: BodyBuffer, sender: Sender) -> Result<Bytes, ApiError> {
        let body = body.finish(headers).await?;
        admit(headers, body, sender)
    }
}

fn admit(headers: &mut HeaderMap, body: Bytes, sender: Sender) -> Result<Bytes, ApiError> {
    remove_transfer_headers(headers);
    if sender == Sender::Client
        && let Some(stripped) = without_transfer_params(&body)?
    {
        headers.remove(CONTENT_LENGTH);
        return Ok(stripped);
    }
    Ok(body)
}
