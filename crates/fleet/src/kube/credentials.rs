//! Where the API server is, and who we are to it.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use kvloom_disagg::Address;
use kvloom_net::fetcher::{Credentials, read_file};
use serde::Deserialize;
use serde::de::IgnoredAny;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

type Failure = Box<dyn Error>;

pub(super) struct Access {
    pub client: reqwest::Client,
    pub server: String,
    token: String,
    token_file: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Kubeconfig {
    current_context: String,
    contexts: Vec<Named<Context>>,
    clusters: Vec<Named<Server>>,
    users: Vec<Named<User>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "context", alias = "cluster", alias = "user")]
    value: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: String,
    user: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Server {
    server: String,
    certificate_authority: PathBuf,
    certificate_authority_data: String,
    insecure_skip_tls_verify: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct User {
    token: String,
    #[serde(rename = "tokenFile")]
    token_file: PathBuf,
    client_certificate: PathBuf,
    client_certificate_data: String,
    client_key: PathBuf,
    client_key_data: String,
    #[serde(alias = "auth-provider")]
    exec: Option<IgnoredAny>,
}

impl Access {
    pub(super) fn find(kubeconfig: Option<&Path>) -> Result<Self, Failure> {
        let listed = || env::split_paths(&env::var_os("KUBECONFIG")?).find(|path| !path.as_os_str().is_empty());
        let at_home = || Some(env::home_dir()?.join(".kube/config")).filter(|path| path.exists());
        let service = env::var("KUBERNETES_SERVICE_HOST").ok().zip(env::var("KUBERNETES_SERVICE_PORT").ok());
        match (kubeconfig.map(Path::to_owned).or_else(listed), service) {
            (None, Some((host, port))) => {
                let server = format!("https://{}", Address { host, port: Some(port.parse()?) });
                let server = Server { server, certificate_authority: "ca.crt".into(), ..Server::default() };
                Self::new(Path::new(SERVICE_ACCOUNT), server, User { token_file: "token".into(), ..User::default() })
            }
            (path, _) => {
                let path = path.or_else(at_home).ok_or("this is no pod, and there is no kubeconfig")?;
                let text = String::from_utf8(read_file(&path)?)?;
                Self::from_kubeconfig(&path, &text).map_err(|error| format!("{}: {error}", path.display()).into())
            }
        }
    }

    /// The file is read for each call, since the kubelet replaces a service account's token.
    pub(super) fn token(&self) -> Option<String> {
        let token = std::fs::read_to_string(&self.token_file).unwrap_or_else(|_| self.token.clone());
        Some(token.trim().to_owned()).filter(|token| !token.is_empty())
    }

    fn from_kubeconfig(path: &Path, text: &str) -> Result<Self, Failure> {
        fn named<T>(all: Vec<Named<T>>, name: &str) -> Option<T> {
            all.into_iter().find(|one| one.name == name).map(|one| one.value)
        }
        let Kubeconfig { current_context, contexts, clusters, users } = kvloom_config::read_yaml(text)?;
        let context = named(contexts, &current_context).ok_or("it has no current context")?;
        let server = named(clusters, &context.cluster).ok_or("its current context has no cluster")?;
        Self::new(path.parent().unwrap_or(path), server, named(users, &context.user).unwrap_or_default())
    }

    /// Relative paths start at `folder`.
    fn new(folder: &Path, server: Server, user: User) -> Result<Self, Failure> {
        if user.exec.is_some() {
            return Err("its user signs in by a plugin; give it a token or a certificate".into());
        }
        let within = |path: PathBuf| if path.as_os_str().is_empty() { path } else { folder.join(path) };
        let pem = |path, data: String| -> Result<_, Failure> {
            Ok(if data.is_empty() { read_file(&within(path))? } else { BASE64_STANDARD.decode(data)? })
        };
        let identity =
            [pem(user.client_certificate, user.client_certificate_data)?, pem(user.client_key, user.client_key_data)?];
        let credentials = Credentials {
            roots: pem(server.certificate_authority, server.certificate_authority_data)?,
            identity: if identity[0].is_empty() { Vec::new() } else { identity.join(&b'\n') },
            verifies: !server.insecure_skip_tls_verify,
        };
        let server = server.server.trim_end_matches('/').to_owned();
        Ok(Self { client: credentials.client()?, server, token: user.token, token_file: within(user.token_file) })
    }
}
