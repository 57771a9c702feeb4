//! An engine behind a relay, which keeps its address through restarts and can cut its connections.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::support::{FILES, Server};

/// The real model's first two layers.
pub(super) fn shallow_model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        symlink(FILES.config.with_file_name(name), folder.path().join(name)).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&std::fs::read(&FILES.config).unwrap()).unwrap();
    config["num_hidden_layers"] = 2.into();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

pub(super) struct Worker {
    pub(super) url: String,
    pub(super) engine: Server,
    model: PathBuf,
    /// The engine's. Setting it, to any value, ends the relay's connections.
    port: watch::Sender<u16>,
}

impl Worker {
    pub(super) async fn start(model: &Path) -> Self {
        let (engine, listener) = (engine(model).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (url, (port, ports)) =
            (format!("http://{}", listener.local_addr().unwrap()), watch::channel(engine.port()));
        tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(relay(caller, ports.clone()));
            }
        });
        Self { url, engine, model: model.to_owned(), port }
    }

    pub(super) async fn restart(&mut self) {
        // Its port may go to another program.
        self.port.send_replace(0);
        self.engine.child.kill().unwrap();
        self.engine = engine(&self.model).await;
        self.port.send_replace(self.engine.port());
    }

    pub(super) async fn freeze(&self, time: Duration) {
        self.engine.signal("STOP");
        tokio::time::sleep(time).await;
        self.engine.signal("CONT");
    }

    pub(super) fn cut_connections(&self) {
        self.port.send_modify(|_| ());
    }
}

async fn engine(model: &Path) -> Server {
    let model = model.to_str().unwrap().to_owned();
    let flags = ["--threads=1", "--kv-cache-memory=4MiB", "--max-model-len=256", "--kv-lease-duration=10"];
    spawn_blocking(move || Server::start(&[&["engine", &model][..], &flags].concat())).await.unwrap()
}

async fn relay(mut caller: TcpStream, mut ports: watch::Receiver<u16>) -> std::io::Result<()> {
    let port = *ports.borrow_and_update();
    let mut called = TcpStream::connect(("127.0.0.1", port)).await?;
    caller.set_nodelay(true).and(called.set_nodelay(true))?;
    tokio::select! {
        copied = copy_bidirectional(&mut caller, &mut called) => copied.map(drop),
        _ = ports.changed() => Ok(()),
    }
}
