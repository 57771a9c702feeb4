use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kvloom_prompt::ModelFiles;
use reqwest::{Client, Response};
use serde_json::{Value, json};

pub(crate) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const COMPLETIONS: &str = "/v1/completions";

/// Downloads the model once, however many tests start at the same moment.
pub(crate) static FILES: LazyLock<ModelFiles> = LazyLock::new(|| ModelFiles::fetch(MODEL).unwrap());

pub(crate) fn kvloom(arguments: &[&str]) -> Command {
    LazyLock::force(&FILES);
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvloom"));
    command.args(arguments).env_remove("KVLOOM_LOG").stdin(Stdio::null());
    command
}

/// The one line that a command prints as it fails.
pub(crate) fn failure(output: Output) -> String {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), message.lines().count()), (Some(1), 1), "{message}");
    message
}

/// A `kvloom` process on a free loopback port. Dropping it kills it.
pub(crate) struct Server {
    pub(crate) child: Child,
    pub(crate) url: String,
    pub(crate) client: Client,
    /// What it logs once it listens.
    pub(crate) log: Option<JoinHandle<String>>,
}

impl Server {
    pub(crate) fn start(arguments: &[&str]) -> Self {
        Self::spawn(kvloom(arguments).args(["--port", "0"]))
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let address = |line: String| Some(line.split_once("listening on ")?.1.to_owned());
        let url = log.by_ref().inspect(|line| eprintln!("{line}")).find_map(address).expect("the server starts");
        let log = Some(std::thread::spawn(move || log.inspect(|line| eprintln!("{line}")).collect()));
        Self { child, url, client: Client::builder().no_proxy().build().unwrap(), log }
    }

    /// Returns its log.
    pub(crate) fn stop(mut self) -> String {
        self.child.kill().unwrap();
        self.log.take().unwrap().join().unwrap()
    }

    pub(crate) fn port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub(crate) fn signal(&self, name: &str) {
        let command = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    pub(crate) fn resident_kib(&self) -> u64 {
        let listed = Command::new("ps").args(["-o", "rss=", "-p", &self.child.id().to_string()]).output().unwrap();
        String::from_utf8(listed.stdout).unwrap().trim().parse().unwrap()
    }

    pub(crate) async fn get(&self, path: &str) -> Response {
        self.client.get(format!("{}{path}", self.url)).send().await.unwrap()
    }

    pub(crate) async fn post(&self, path: &str, body: &Value) -> Response {
        self.client.post(format!("{}{path}", self.url)).json(body).send().await.unwrap()
    }

    pub(crate) async fn reply(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body).await;
        let (status, reply) = (response.status(), response.json::<Value>().await.unwrap());
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub(crate) async fn post_with(&self, path: &str, headers: &[(&str, &str)], body: &Value) -> Response {
        let request = self.client.post(format!("{}{path}", self.url)).json(body);
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value)).send().await.unwrap()
    }

    /// The rank that served a completion or a chat, and the tokens that it had cached.
    pub(crate) async fn on_rank(&self, headers: &[(&str, &str)], body: &Value) -> (usize, u64) {
        let response = self.post_with(if body["prompt"].is_null() { CHAT } else { COMPLETIONS }, headers, body).await;
        assert_eq!(response.headers().get_all("x-kvloom-rank").iter().count(), 1);
        let rank = response.headers()["x-kvloom-rank"].to_str().unwrap().parse().unwrap();
        (rank, cached_tokens(&response.json().await.unwrap()))
    }

    /// The sum of a metric over all its labels.
    pub(crate) async fn metric(&self, name: &str) -> f64 {
        let page = self.get("/metrics").await.text().await.unwrap();
        let series = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {name} in {page}"))
    }

    pub(crate) async fn wait_for(&self, name: &str, holds: impl Fn(f64) -> bool) {
        let began = Instant::now();
        while !holds(self.metric(name).await) {
            assert!(began.elapsed() < Duration::from_secs(300), "{name} stays at {}", self.metric(name).await);
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub(crate) fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(1000..30_000)).collect()
}

/// A greedy completion of exactly `length` tokens.
pub(crate) fn completion(prompt: &[u32], length: usize) -> Value {
    json!({"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": true})
}

pub(crate) fn cached_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}
