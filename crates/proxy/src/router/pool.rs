//! The router's side of discovery: its workers follow a pool, and its requests obey the pool's policies.

use std::collections::HashMap;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_LENGTH;
use kvloom_api::outline::Outline;
use kvloom_api::{ApiType, edited_body};
use kvloom_fleet::WorkerSpec;
use kvloom_fleet::discovery::{PoolWatch, Restorer, with_model};
use kvloom_fleet::prompt::Fields;
use kvloom_net::intake::Sender;
use kvloom_net::{Dialer, Trust};
use kvloom_route::Role;
use kvloom_route::profiles::Stage;

use super::call::ReadBody;
use super::refusal::error_response;
use crate::Gateway;

/// The priority of the objective that a request names, which stands over the one in its body.
#[derive(Clone, Copy)]
pub(super) struct Objective(pub i32);

impl Gateway {
    /// A worker that leaves the pool is drained. One that changes its role is added again once it has been.
    pub(super) async fn follow_pool(self, mut pool: PoolWatch) {
        let dialer = Dialer::new(Trust::Nobody, usize::MAX).expect("it loads no certificates");
        let mut enlisted = HashMap::<String, Role>::new();
        loop {
            let current = pool.borrow_and_update().clone();
            let endpoints = current.iter().flat_map(|pool| &pool.endpoints);
            let wanted: HashMap<_, _> = endpoints
                .filter_map(|endpoint| {
                    Some((format!("http://{}", endpoint.address), Stage::role_of(&endpoint.labels)?))
                })
                .collect();
            for (name, _) in enlisted.extract_if(|name, role| wanted.get(name) != Some(role)) {
                self.set_draining(&name, true);
            }
            let mut is_settled = true;
            for (name, role) in wanted {
                let Some(url) = name.parse().ok().filter(|_| !enlisted.contains_key(&name)) else { continue };
                let is_in = match self.enlist(WorkerSpec { upstream: dialer.upstream(url), role, cache: None }) {
                    Ok(ranks) => {
                        tokio::spawn(self.watch(ranks));
                        true
                    }
                    Err(known) => known.role == role && self.set_draining(&name, false),
                };
                is_settled &= is_in;
                enlisted.extend(is_in.then_some((name, role)));
            }
            tokio::select! {
                Ok(()) = pool.changed() => {}
                () = tokio::time::sleep(self.config.health_interval), if !is_settled => {}
                else => return,
            }
        }
    }
}

pub(super) async fn apply_policies(State(gateway): State<Gateway>, mut request: Request, next: Next) -> Response {
    let Some(pool) = gateway.config.pool.as_ref().and_then(|pool| pool.borrow().clone()) else {
        return next.run(request).await;
    };
    if let Some(priority) = pool.priority(request.headers()) {
        request.extensions_mut().insert(Objective(priority));
    }
    if pool.rewrites.is_empty() {
        return next.run(request).await;
    }
    let (mut head, body) = request.into_parts();
    let body = match gateway.intake.read(&mut head, body, Sender::Client).await {
        Ok(body) => body,
        Err(error) => return error_response(ApiType::from_path(head.uri.path()), error),
    };
    let rewritten =
        Fields::read(&Outline::of(&body)).ok().flatten().and_then(|fields| fields.model()).and_then(|model| {
            let target = pool.rewrites.draw(&model)?;
            Some((edited_body(&body, with_model(body.clone(), target).ok()?), Restorer::new(&model, target)))
        });
    let (edited, restorer) = rewritten.unzip();
    head.extensions.insert(ReadBody(edited.unwrap_or(body)));
    head.headers.remove(CONTENT_LENGTH);
    let response = next.run(Request::from_parts(head, Body::empty())).await;
    let Some(mut restorer) = restorer else { return response };
    let (mut head, reply) = response.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    let chunks = reply.into_data_stream().map(|chunk| (chunk, false)).chain(stream::iter([(Ok(Bytes::new()), true)]));
    let restored = chunks.map(move |(chunk, is_last)| chunk.map(|chunk| restorer.push(&chunk, is_last)));
    Response::from_parts(head, Body::from_stream(restored))
}
