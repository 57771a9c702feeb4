//! `--allowed-origins`.

use kvloom_net::cors::{Origin, allow_origins};

#[derive(clap::Args)]
pub(crate) struct OriginsFlag {
    /// Let web pages of this origin, such as https://app.example.com, call the server from a browser (CORS); `*` is
    /// any. Repeat it or use commas for more [default: none]
    #[arg(long, value_name = "ORIGIN", value_parser = parse)]
    allowed_origins: Vec<OriginList>,
}

#[derive(Clone)]
struct OriginList(Vec<Origin>);

/// vLLM's flag takes a JSON list.
fn parse(text: &str) -> anyhow::Result<OriginList> {
    let origins: Vec<String> = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text)?,
        false => text.split(',').map(Into::into).collect(),
    };
    Ok(OriginList(origins.iter().map(|origin| origin.parse()).collect::<Result<_, _>>()?))
}

impl OriginsFlag {
    pub(crate) fn allow(&self, app: axum::Router) -> axum::Router {
        allow_origins(app, &Vec::from_iter(self.allowed_origins.iter().flat_map(|list| list.0.clone())))
    }
}
