//! `bench` and `simulate`, and the help that every command has.

use serde_json::Value;

use crate::support::{MODEL, Server, failure, kvloom};

fn run(arguments: &str) -> String {
    let output = kvloom(&arguments.split(' ').collect::<Vec<_>>()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn report(arguments: &str) -> Value {
    serde_json::from_str(&run(&format!("{arguments} --json"))).unwrap()
}

#[tokio::test]
async fn bench_counts_what_the_server_counts_and_its_calibration_drives_a_simulation() {
    let (server, folder) = (Server::start(&["serve", MODEL, "--max-model-len=300"]), tempfile::tempdir().unwrap());
    let workload =
        "--requests 6 --concurrency 1 --shared-texts 1 --shared-tokens 128 --input-tokens 16 --output-tokens 4";
    let measured = report(&format!("bench {} {workload}", server.url));
    let (cached, prompt) = ("vllm:prompt_tokens_cached_total", "vllm:prompt_tokens_total");
    let hit_rate = server.metric(cached).await / server.metric(prompt).await;
    assert!((measured["hit_rate"].as_f64().unwrap() - hit_rate).abs() < 1e-9 && measured["errors"] == 0, "{measured}");
    assert_eq!(measured["output_tokens"].as_f64(), Some(server.metric("vllm:generation_tokens_total").await));

    let file = folder.path().join("speeds.json");
    run(&format!("bench {} --calibrate {}", server.url, file.display()));
    let predicted = report(&format!("simulate --workers 1 --calibration {} {workload}", file.display()));
    assert!((predicted["hit_rate"].as_f64().unwrap() - hit_rate).abs() < 0.1, "{predicted}");
    assert!(predicted["ttft_mean_s"].as_f64() > Some(0.0));
}

#[test]
fn simulate_compares_sizes_and_policies_and_plans() {
    let compared = report("simulate --workers 2,4 --policy cost,round-robin --workload multi-turn");
    let names: Vec<_> = compared["runs"].as_array().unwrap().iter().map(|run| run["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["cost on 2", "round-robin on 2", "cost on 4", "round-robin on 4"]);
    assert!(compared["hit_rate"].as_f64() > compared["runs"][1]["hit_rate"].as_f64());
    assert_eq!(report("simulate --plan")["workers"], 1);
    assert!(run("simulate").contains("an estimate"));
    assert!(failure(kvloom(&["simulate", "--html", "/no/such/folder"]).output().unwrap()).contains("cannot write"));
}

#[test]
fn simulate_pulls_over_links_and_loads_from_tiers() {
    let scattered =
        "simulate --workers 2 --policy round-robin --workload multi-turn --requests 200 --cache-tokens 8000";
    let [plain, linked, off, tiered] =
        ["", " --link-gbps 200", " --link-gbps 200 --no-pulls", " --tier-tokens 1000000"]
            .map(|flags| report(&format!("{scattered}{flags}")));
    assert_eq!(off["runs"], plain["runs"]);
    for (run, key) in [(linked, "pulled_tokens"), (tiered, "loaded_tokens")] {
        assert!(run[key].as_u64() > Some(0) && run["hit_rate"].as_f64() > plain["hit_rate"].as_f64(), "{run}");
    }
}

#[test]
fn simulate_compares_autoscalers_under_a_load_that_rises_and_falls() {
    let command = "simulate --rate 20 --requests 4000 --swing 5 --period 200";
    let compared = report(&format!("{command} --autoscale kvloom,queue=0.5 --startup-time 10 --min-workers 2"));
    let names: Vec<_> = compared["runs"].as_array().unwrap().iter().map(|run| run["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["cost by kvloom", "cost by queue=0.5"]);
    assert!(compared["worker_hours"].as_f64() < report(command)["worker_hours"].as_f64());
    let run = |flags: &str| kvloom(&["simulate"]).args(flags.split(' ')).output().unwrap();
    for (flags, cause) in [("--autoscale queue=0", "queue=N"), ("--autoscale kvloom --plan", "cannot be used with")] {
        let output = run(flags);
        assert!(
            output.status.code() == Some(2) && String::from_utf8(output.stderr).unwrap().contains(cause),
            "{flags}"
        );
    }
    for (flags, cause) in [
        ("--autoscale kvloom --min-workers 3 --max-workers 2", "at most --max-workers"),
        ("--swing 5 --concurrency 2", "--concurrency"),
    ] {
        assert!(failure(run(flags)).contains(cause), "{flags}");
    }
}

#[test]
fn simulate_replays_agent_sessions_through_replicas() {
    let folder = tempfile::tempdir().unwrap();
    let step = |blocks: u64| serde_json::json!({"in": 64 * blocks, "out": 9, "hash_ids": Vec::from_iter(0..blocks), "think_time": 2});
    let (file, steps) = (folder.path().join("session.json"), Vec::from_iter((100..110).map(step)));
    std::fs::write(&file, serde_json::json!({"block_size": 64, "requests": steps}).to_string()).unwrap();
    let command = format!("simulate {} --agents 6 --warmup 10 --duration 60", file.display());
    let hit_rate = |flags| report(&format!("{command} --workers 4 --replicas {flags}"))["hit_rate"].as_f64().unwrap();
    assert!(hit_rate("4") > 0.85 && hit_rate("4 --no-shared-state") < 0.8);
    assert_eq!(report(&format!("{command} --plan"))["workers"], 1);
    assert!(run(&command).contains("steps a minute"));
    let refusal = kvloom(&["simulate", file.to_str().unwrap(), "--requests", "5"]).output().unwrap();
    assert!(failure(refusal).contains("--duration"));
}

#[test]
fn every_example_in_the_help_parses_and_shells_get_completions() {
    let help = run("--help");
    let commands = help.split("Commands:\n").nth(1).unwrap().lines().map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|&command| command != "help") {
        let help = run(&format!("{command} --help"));
        let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  kvloom ")).collect();
        assert!(!examples.is_empty(), "{command}");
        for example in examples {
            assert_eq!(run(&format!("{} --help", example.split(" >").next().unwrap())), help);
        }
    }
    assert!(run("completions bash").contains("--kv-cache-memory"));
    assert_eq!(run("--version"), format!("kvloom {}\n", env!("CARGO_PKG_VERSION")));
}
