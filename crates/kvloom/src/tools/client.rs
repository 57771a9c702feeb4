//! The flags of the commands that talk to a server.

use kvloom_bench::Client;
use kvloom_net::BaseUrl;

#[derive(clap::Args)]
pub(crate) struct ClientFlags {
    /// The model to ask [default: the first that the server lists]
    #[arg(long, visible_alias = "model-name")]
    model: Option<String>,
    /// The server's API key, which is sent as a bearer token
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

pub(crate) const DEFAULT_URL: &str = "http://127.0.0.1:8000";

impl ClientFlags {
    /// The client, and the model's name.
    pub(crate) async fn connect(&self, url: &BaseUrl) -> anyhow::Result<(Client, String)> {
        let client = Client::new(url.to_string(), self.api_key.clone())?;
        let model = match &self.model {
            Some(model) => model.clone(),
            None => client.first_model().await?,
        };
        Ok((client, model))
    }
}
