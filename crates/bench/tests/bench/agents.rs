use std::io::Write;
use std::path::Path;

use fastrand::Rng;
use kvloom_bench::planning::Goal;
use kvloom_bench::workload::{AgentOptions, holds_sessions};
use kvloom_route::{Policy, QueueSize};
use lzma_rust2::{XzOptions, XzWriter};
use serde_json::{Value, json};

use crate::*;

/// A request of whole blocks of 64 tokens, and a few more that fill none.
pub(crate) fn step(blocks: impl IntoIterator<Item = u64>, out: u32, think_time: f64) -> Value {
    let blocks = Vec::from_iter(blocks);
    json!({"t": 0.0, "type": "s", "in": 64 * blocks.len() + 9, "out": out, "hash_ids": blocks, "think_time": think_time})
}

pub(crate) fn session(requests: impl IntoIterator<Item = Value>) -> String {
    json!({"id": "trace", "block_size": 64, "requests": Vec::from_iter(requests)}).to_string()
}

pub(crate) fn replay(text: &str, options: AgentOptions) -> anyhow::Result<Workload> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("one.json"), text)?;
    Workload::read_sessions(folder.path(), options, 0)
}

fn agents(count: usize) -> AgentOptions {
    AgentOptions { agents: Some(count), ..AgentOptions::default() }
}

/// Sessions of about 3,000 tokens that grow by a block or two a step, with mostly short pauses.
pub(crate) fn recordings(seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    let one = |_| {
        let mut blocks = rng.u64(10..40);
        session((0..rng.usize(20..40)).map(|_| {
            blocks += rng.u64(1..3);
            step(0..blocks, rng.u32(50..250), if rng.u8(..6) == 0 { 25.0 } else { 1.0 + 3.0 * rng.f64() })
        }))
    };
    (0..12).map(one).collect()
}

#[test]
fn a_file_a_folder_and_an_archive_hold_the_same_sessions() {
    let (folder, text) = (tempfile::tempdir().unwrap(), recordings(0));
    let path = |name: &str| folder.path().join(name);
    std::fs::create_dir(path("folder")).unwrap();
    for (name, text) in [("a.json", &*format!("\u{feff}{text}\r\n")), ("._a.json", "\0"), ("README.md", "# Sessions")] {
        std::fs::write(path("folder").join(name), text).unwrap();
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_dir_all("sessions", path("folder")).unwrap();
    let (tar, mut xz) = (archive.into_inner().unwrap(), XzWriter::new(Vec::new(), XzOptions::with_preset(0)).unwrap());
    xz.write_all(&tar).unwrap();
    let xz = xz.finish().unwrap();
    for (name, bytes) in [("all.tar", &tar[..]), ("all.tar.xz", &xz), ("cut.tar.xz", &xz[..xz.len() / 2])] {
        std::fs::write(path(name), bytes).unwrap();
    }
    std::fs::write(path("trace.json"), row(0, &[1], 1)).unwrap();

    let options = AgentOptions { warmup: 10.0, duration: 60.0, ..agents(3) };
    let run = |path: &Path| Workload::read_sessions(path, options, 0).map(|all| simulate(fleet(1, &speeds()), &all));
    for name in ["folder", "folder/a.json", "all.tar", "all.tar.xz"] {
        assert!(holds_sessions(&path(name)), "{name}");
        assert_eq!(run(&path(name)).unwrap(), simulate(fleet(1, &speeds()), &replay(&text, options).unwrap()));
    }
    assert!(run(&path("cut.tar.xz")).unwrap_err().to_string().contains("cut.tar.xz"));
    assert!(!holds_sessions(&path("trace.json")));
}

#[test]
fn a_step_reuses_its_own_session_alone_and_waits_as_the_recording_did() {
    let subagent = json!({"type": "subagent", "requests": [step(50..90, 1, 0.0)]});
    let text = session([step(0..4, 1, 0.0), subagent, step(0..8, 1, 500.0), step([0, 1, 20, 21], 1, 9.0)]);
    let run = simulate(fleet(1, &speeds()), &replay(&text, AgentOptions { duration: 20_000.0, ..agents(1) }).unwrap());
    assert_near(run.hit_rate, (4.0 + 2.0) / 16.0);
    assert_near(run.steps_per_minute, 3.0 * 60.0 / (60.0 + 9.0 + 0.64));

    let options = AgentOptions { shrink: 2, speedup: 4.0, max_pause: 31.0, ..agents(1) };
    let run = simulate(fleet(1, &speeds()), &replay(&text, options).unwrap());
    assert_near(Some(run.prompt_tokens as f64 / run.requests as f64), 16.0 * 32.0 / 3.0);
    assert_near(run.steps_per_minute, 3.0 * 60.0 / (10.0 + 0.32));
}

#[test]
fn a_bad_session_is_refused_with_its_place_and_cause() {
    let good = session([step(0..2, 5, 1.0), step(0..3, 7, 2.0)]);
    for (from, to, cause) in [
        ("[0,1,2]", "[0,1]", "`requests[1]`: 201 tokens in blocks of 64 need 3 `hash_ids`, not 2"),
        (r#""out":7,"#, "", "`requests[1]`: missing field `out`"),
        (r#""out":7"#, r#""out":-7"#, "`requests[1].out`: -7 is not a whole number"),
        (r#""think_time":2"#, r#""thinktime":2"#, "`requests.1.thinktime` looks like a misspelling of `think_time`"),
        (":64", ":0", "`block_size` must be from 1"),
        (r#""s""#, r#""subagent""#, "holds no `.json` file of a session with a request"),
    ] {
        let error = format!("{:#}", replay(&good.replace(from, to), agents(1)).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_agent_that_is_refused_or_still_waits_counts_from_its_first_try() {
    // A request takes 10 s, one runs at a time, and the queue holds none.
    let options = AgentOptions { warmup: 0.0, duration: 100.0, ..agents(3) };
    let workload = replay(&session([step(0..1, 1000, 0.0)]), options).unwrap();
    let policy = PolicyConfig { max_in_flight: Some(1), queue_limit: QueueSize::default(), ..PolicyConfig::default() };
    let run = simulate(Fleet { scheduler: &policy.into(), ..fleet(1, &speeds()) }, &workload);
    assert_eq!((run.errors, run.agents_unserved, run.ttft_max_s), (0, Some(2), Some(100.0)));
    assert_eq!(run.attainment, run.requests as f64 / (run.requests + 2) as f64);
}

#[test]
fn a_plan_finds_the_workers_for_so_many_agents() {
    let (speeds, goal) =
        (Speeds { cache_tokens: 30_000, ..speeds() }, Goal { targets: TARGETS, attainment: 0.95, max_workers: 8 });
    let workers = |count| {
        let workload = replay(&recordings(0), AgentOptions { warmup: 60.0, duration: 100.0, ..agents(count) });
        let plan = goal.plan(&[fleet(1, &speeds)], &workload.unwrap(), 0).unwrap();
        plan.runs[0].summary(TARGETS).shape.unwrap().size()
    };
    assert_eq!(workers(3), 1);
    assert!((3..=5).contains(&workers(24)));
}

/// Each worker's cache holds about ten sessions, and the agents are three times as many.
#[test]
fn past_the_caches_size_throughput_holds_and_every_agent_is_served() {
    let speeds = Speeds { cache_tokens: 30_000, ..speeds() };
    for seed in 0..2 {
        let workers = 2 + seed as usize;
        let run = |each: usize, policy, routers| {
            let options = AgentOptions { warmup: 150.0, duration: 450.0, ..agents(each * workers) };
            let (workload, policy) =
                (replay(&recordings(seed), options), PolicyConfig { policy, ..Default::default() });
            simulate(Fleet { scheduler: &policy.into(), routers, ..fleet(workers, &speeds) }, &workload.unwrap())
        };
        let [one, shared, apart] =
            [(1, None), (4, Some(0.001)), (4, None)].map(|(replicas, share_delay)| Routers { replicas, share_delay });
        let runs = [run(9, Policy::Cost, one), run(30, Policy::Weighted, one)]
            .into_iter()
            .chain([one, shared, apart].map(|routers| run(30, Policy::Cost, routers)));
        let runs = Vec::from_iter(runs.map(|run| (run.steps_per_minute.unwrap(), run.agents_unserved.unwrap())));
        let [(fitting, _), (rival, _), (past, 0), (shared, 0), (apart, _)] = runs[..] else { panic!("{runs:?}") };
        assert!(past > 0.85 * fitting && past > 2.0 * rival, "seed {seed}: {runs:?}");
        assert!(shared > 0.9 * past && apart < 0.7 * past, "seed {seed}: {runs:?}");
    }
}
