//! `POST /reset_prefix_cache`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State as With;
use axum::http::Uri;
use futures_util::future::join_all;
use kvloom_api::ApiError;
use serde_json::{Value, json};

use crate::ranks::Ranks;
use crate::stored::parameter;

/// Empties every rank's cache in memory. `success` is false if requests or transfers still hold some blocks.
pub(crate) async fn reset(With(ranks): With<Arc<Ranks>>, uri: Uri) -> Result<Json<Value>, ApiError> {
    let wants_disk = parameter(&uri, "reset_external").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if wants_disk && ranks.states[0].options.disk.is_some() {
        let message = "The disk tier may be shared with other engines, and is not reset. Delete its files instead.";
        return Err(ApiError::bad_value("reset_external", message));
    }
    let emptied = join_all(ranks.states.iter().map(|state| state.engine.reset_cache())).await;
    Ok(Json(json!({"success": emptied.into_iter().all(|is_empty| is_empty)})))
}
