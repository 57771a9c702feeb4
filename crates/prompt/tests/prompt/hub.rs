use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use kvloom_prompt::{Checks, FileError, Hub, ModelFiles};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assert_fails;
use crate::gguf::writer::Writer;

#[derive(Clone, Copy)]
enum Answer {
    File(&'static str),
    /// Announces more bytes than it sends.
    Cut,
    HangUp,
    /// A status line, and any further headers.
    Status(&'static str),
}

#[derive(Default)]
struct Script {
    answers: HashMap<&'static str, Answer>,
    asked: Vec<String>,
}

/// A hub on loopback that serves one model, and an empty cache.
struct Mock {
    hub: Hub,
    script: Arc<Mutex<Script>>,
    _cache: TempDir,
}

impl Mock {
    fn new() -> Mock {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (cache, script) = (TempDir::new().unwrap(), Arc::<Mutex<Script>>::default());
        let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
        let served = script.clone();
        thread::spawn(move || listener.incoming().for_each(|socket| answer(socket.unwrap(), &served)));
        let mock = Mock {
            hub: Hub { cache_dir: cache.path().into(), endpoint, offline: false, revision: None },
            script,
            _cache: cache,
        };
        for name in ["config.json", "tokenizer.json", "generation_config.json"] {
            mock.set(name, Answer::File("{}"));
        }
        mock.set("model.safetensors", Answer::File("weights"));
        mock
    }

    fn set(&self, name: &'static str, answer: Answer) {
        self.script.lock().unwrap().answers.insert(name, answer);
    }

    fn fetch(&self) -> Result<ModelFiles, FileError> {
        self.fetch_checked(Ok(()), Ok(()))
    }

    fn fetch_checked(
        &self,
        config: Result<(), &str>,
        before_weights: Result<(), &str>,
    ) -> Result<ModelFiles, FileError> {
        ModelFiles::fetch_from(
            &self.hub,
            "owner/tiny",
            &Checks { config: &|_| config, before_weights: &|_| before_weights },
        )
    }

    /// The files asked for since the last call.
    fn asked(&self) -> Vec<String> {
        let mut asked = std::mem::take(&mut self.script.lock().unwrap().asked);
        asked.dedup();
        asked
    }
}

fn answer(mut socket: TcpStream, script: &Mutex<Script>) {
    let head: Vec<_> =
        BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let path = head[0].split(' ').nth(1).unwrap();
    let Some(path) = path.strip_prefix("/owner/tiny/resolve/") else {
        assert!(path.starts_with("/api/models/owner/tiny/tree/"), "{path}");
        let entry = |name| json!({"type": "file", "oid": "0", "size": 1, "path": name});
        let body = script.lock().unwrap().answers.keys().map(entry).collect::<Value>().to_string();
        return write!(socket, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len())
            .unwrap();
    };
    let (revision, name) = path.split_once('/').unwrap();
    // `main` is the commit of a's, and `v2` that of b's.
    let commit = ['a', 'b'].map(|digit| digit.to_string().repeat(40)).into_iter().zip(["main", "v2"]);
    let commit =
        commit.filter(|(commit, branch)| revision == commit || revision == *branch).map(|known| known.0).next();
    let mut script = script.lock().unwrap();
    script.asked.push(name.into());
    let ok = format!(
        "200 OK\r\netag: \"{}\"\r\nx-repo-commit: {}",
        name.replace('/', "-"),
        commit.clone().unwrap_or_default()
    );
    let (status, body, length) = match commit.and(script.answers.get(name)) {
        Some(Answer::File(text)) => (ok.as_str(), *text, text.len()),
        Some(Answer::Cut) => (ok.as_str(), "{", 100),
        Some(Answer::HangUp) => return,
        Some(Answer::Status(status)) => (*status, "", 0),
        None => ("404 Not Found", "", 0),
    };
    let body = if head[0].starts_with("HEAD") { "" } else { body };
    write!(socket, "HTTP/1.1 {status}\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}").unwrap();
}

#[test]
fn a_cached_model_asks_the_hub_nothing() {
    let mock = Mock::new();
    let files = mock.fetch().unwrap();
    assert_eq!(fs::read_to_string(&files.weights[0]).unwrap(), "weights");
    assert!(files.generation_config.is_some() && files.tokenizer_config.is_none());
    mock.asked();
    assert_eq!(mock.fetch().unwrap(), files);
    assert_eq!(mock.asked(), [""; 0]);
}

#[test]
fn an_interrupted_download_is_completed_by_the_next_start() {
    for name in ["config.json", "tokenizer.json", "generation_config.json", "model.safetensors"] {
        let mock = Mock::new();
        mock.set(name, Answer::Cut);
        assert_fails(mock.fetch(), &["cannot download", name]);
        mock.set(name, Answer::File("[]"));
        let files = mock.fetch().unwrap();
        assert_eq!(fs::read_to_string(files.config.with_file_name(name)).unwrap(), "[]");
        assert!(files.generation_config.is_some());
    }
}

#[test]
fn a_sharded_model_is_downloaded_and_then_cached() {
    let mock = Mock::new();
    mock.set("model.safetensors", Answer::Status("404 Not Found"));
    mock.set("model.safetensors.index.json", Answer::File(r#"{"weight_map": {"x": "one", "y": "two"}}"#));
    mock.set("one", Answer::File("1"));
    mock.set("two", Answer::Cut);
    assert_fails(mock.fetch(), &["two"]);
    mock.set("two", Answer::File("2"));
    mock.asked();
    let shards: Vec<_> = mock.fetch().unwrap().weights.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    assert_eq!(shards, ["1", "2"]);
    assert_eq!(mock.asked(), ["two"]);
}

#[test]
fn a_refused_config_stops_the_download() {
    let mock = Mock::new();
    assert_fails(mock.fetch_checked(Err("not a Llama"), Ok(())), &["not a Llama"]);
    assert_eq!(mock.asked(), ["config.json"]);
}

#[test]
fn every_other_file_is_checked_before_the_weights_are_downloaded() {
    let mock = Mock::new();
    assert_fails(mock.fetch_checked(Ok(()), Err("bad template")), &["bad template"]);
    assert_eq!(
        mock.asked(),
        ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
    );
}

#[test]
fn a_revision_is_a_branch_or_a_commit() {
    for revision in ["v2".to_owned(), "b".repeat(40)] {
        let mut mock = Mock::new();
        let main = mock.fetch().unwrap();
        mock.hub.revision = Some(revision);
        let files = mock.fetch().unwrap();
        assert!(files.weights[0].parent().unwrap().ends_with("b".repeat(40)), "{files:?}");
        mock.asked();
        assert_eq!(mock.fetch().unwrap(), files);
        mock.hub.revision = None;
        assert_eq!((mock.fetch().unwrap(), mock.asked()), (main, Vec::new()));
    }
    for (revision, fault) in [("v3", "has no revision"), (&"c".repeat(40), "has no revision"), ("../x", "not the name")]
    {
        let mut mock = Mock::new();
        mock.hub.revision = Some(revision.into());
        assert_fails(mock.fetch(), &[revision, fault]);
    }
}

#[test]
fn a_cache_filled_at_a_commit_is_used_when_the_hub_is_out_of_reach() {
    let mut mock = Mock::new();
    mock.hub.revision = Some("b".repeat(40));
    let files = mock.fetch().unwrap();
    mock.hub.revision = None;
    mock.set("config.json", Answer::HangUp);
    assert_eq!(mock.fetch().unwrap(), files);
    mock.hub.offline = true;
    assert_eq!(mock.fetch().unwrap(), files);

    mock.set("config.json", Answer::File("{}"));
    mock.hub = Hub { offline: false, revision: Some("a".repeat(40)), ..mock.hub };
    mock.fetch().unwrap();
    mock.hub = Hub { offline: true, revision: None, ..mock.hub };
    assert_fails(mock.fetch(), &["--revision", &"a".repeat(40), &"b".repeat(40)]);
    mock.hub.revision = Some("bbbbbbb".into());
    assert_eq!(mock.fetch().unwrap(), files);
}

#[test]
fn offline_uses_only_the_cache() {
    let mut mock = Mock::new();
    mock.hub.offline = true;
    assert_fails(mock.fetch(), &["owner/tiny", "HF_HUB_OFFLINE"]);
    assert_eq!(mock.asked(), [""; 0]);
    mock.hub.offline = false;
    let files = mock.fetch().unwrap();
    mock.hub.offline = true;
    assert_eq!(mock.fetch().unwrap(), files);
}

#[test]
fn cached_weights_start_without_an_optional_file_that_cannot_be_had() {
    let mock = Mock::new();
    fs::remove_file(mock.fetch().unwrap().generation_config.unwrap()).unwrap();
    mock.set("generation_config.json", Answer::HangUp);
    assert_eq!(mock.fetch().unwrap().generation_config, None);
    mock.set("generation_config.json", Answer::File("{}"));
    assert!(mock.fetch().unwrap().generation_config.is_some());
}

#[test]
fn each_refusal_names_its_cause() {
    let cases = [
        (Answer::Status("404 Not Found"), "was not found"),
        (Answer::Status("401 Unauthorized"), "was not found"),
        (Answer::Status("401 Unauthorized\r\nx-error-code: GatedRepo"), "gated"),
        (Answer::Status("403 Forbidden"), "gated"),
        (Answer::HangUp, "connection"),
    ];
    for (answer, cause) in cases {
        let mock = Mock::new();
        mock.set("config.json", answer);
        assert_fails(mock.fetch(), &["owner/tiny", cause]);
    }
}

#[test]
fn a_quantization_names_a_gguf_file_with_all_its_parts_and_is_then_found_without_the_hub() {
    let (mut mock, folder) = (Mock::new(), TempDir::new().unwrap());
    mock.script.lock().unwrap().answers.clear();
    let serve = |name, bytes| mock.set(name, Answer::File(String::from_utf8(bytes).unwrap().leak()));
    for name in ["tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf", "tiny.BF16.gguf", "mmproj-F16.gguf", "../tiny-Q2_K.gguf"] {
        serve(name, Writer::default().bytes());
    }
    let parts =
        Writer::default().add("a", &[1], 0, vec![0; 4]).add("b", &[1], 0, vec![0; 4]).save_split(folder.path(), "m", 2);
    let names = ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"];
    names.into_iter().zip(parts).for_each(|(name, part)| serve(name, fs::read(part).unwrap()));
    let fetch = |mock: &Mock, model| {
        ModelFiles::fetch_from(&mock.hub, model, &Checks::<&str> { config: &|_| Ok(()), before_weights: &|_| Ok(()) })
    };

    assert!(fetch(&mock, "owner/tiny:q4_k_m").unwrap().config.ends_with("tiny-Q4_K_M.gguf"));
    let split = fetch(&mock, "owner/tiny:Q8_0").unwrap();
    assert_eq!(
        (split.weights.len(), mock.asked()),
        (2, ["tiny-Q4_K_M.gguf", names[0], names[1]].map(String::from).into())
    );
    assert_fails(fetch(&mock, "owner/tiny:F16"), &["has no GGUF file for `F16`; it has BF16, Q4_K_M, Q8_0"]);
    assert_fails(fetch(&mock, "owner/tiny"), &["name one as `owner/tiny:QUANT`"]);
    mock.hub.offline = true;
    assert_eq!(fetch(&mock, "owner/tiny:Q8_0").unwrap(), split);
    assert_fails(fetch(&mock, "owner/tiny:BF16"), &["HF_HUB_OFFLINE"]);
}
