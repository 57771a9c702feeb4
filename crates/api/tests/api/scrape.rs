//! What a router reads from other engines' metrics pages.

use kvloom_api::scrape::Scrape;

/// The tokens of the whole cache, those of a block, and the data-parallel ranks.
fn shape(lines: impl IntoIterator<Item = String>) -> (u64, u64, usize) {
    let scrape = Scrape::read(&Vec::from_iter(lines).join("\n"));
    let cache = scrape.cache.unwrap();
    (cache.tokens, cache.block_tokens, scrape.ranks)
}

#[test]
fn vllms_total_of_blocks_counts_once() {
    for (own, expected) in
        [("", 3200), (r#",kv_cache_size_tokens="None""#, 3200), (r#",kv_cache_size_tokens="900""#, 1800)]
    {
        let line =
            |rank| format!(r#"vllm:cache_config_info{{block_size="16",engine="{rank}",num_gpu_blocks="200"{own}}} 1"#);
        assert_eq!(shape([0, 1].map(line)), (expected, 16, 2), "{own}");
    }
}

#[test]
fn sglangs_tensor_parallel_ranks_share_one_cache() {
    let lines =
        |labels: &str| format!("sglang:max_total_num_tokens{{{labels}}} 8192.0\nsglang:page_size{{{labels}}} 16.0");
    assert_eq!(shape([r#"tp_rank="0""#, r#"tp_rank="1""#].map(lines)), (8192, 16, 1));
    let ranks = (0..4).map(|part| lines(&format!(r#"dp_rank="{}",tp_rank="{part}""#, part / 2)));
    assert_eq!(shape(ranks), (16384, 16, 2));
}

#[test]
fn sglangs_restart_shows_with_no_start_time() {
    let page = |load, served| format!("sglang:startup_time_seconds{{phase=\"load_weight\"}} {load}\n{served}");
    let served = "sglang:prompt_tokens_total{is_streaming=\"true\"} 148.0";
    let earlier = Scrape::read(&page(2.5, served));
    for (later, has_restarted) in [(page(2.5, served), false), (page(2.6, served), true), (page(2.5, ""), true)] {
        assert_eq!(Scrape::read(&later).restarted_since(&earlier), has_restarted, "{later}");
    }
}
