//! Recorded agent sessions in the format of WEKA's kv-cache-tester: a JSON object for each session.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use hashbrown::HashSet;
use kvloom_route::Seconds;
use lzma_rust2::XzReader;
use serde::Deserialize;
use serde::de::IgnoredAny;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{AgentOptions, MAX_PASSAGES, MAX_TOKENS, Passage, Turn, Voice};
use crate::json_lines::{self, Whole, whole};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// A modelled cache evicts whole passages, so none is longer than this many blocks.
const PASSAGE_BLOCKS: usize = 32;

#[derive(Deserialize)]
struct Recording {
    #[serde(deserialize_with = "whole")]
    block_size: u32,
    requests: Vec<Row>,
}

/// One request, or a sub-agent, which has no lengths of its own.
#[derive(Deserialize)]
struct Row {
    #[serde(rename = "type", default)]
    kind: String,
    #[serde(rename = "in")]
    input: Option<Whole<u32>>,
    out: Option<Whole<u32>>,
    hash_ids: Option<Vec<Whole<u64>>>,
    think_time: Option<Seconds>,
}

struct Request {
    /// Invariant: not empty.
    blocks: Vec<u64>,
    output: u32,
    pause: Seconds,
}

/// Whether a path names agent sessions, and not a trace: a folder, an archive, or a `.json` file that has `requests`.
pub fn holds_sessions(path: &Path) -> bool {
    #[derive(Deserialize)]
    struct Outline {
        #[serde(rename = "requests")]
        _requests: IgnoredAny,
    }
    let is_one = || json_lines::read(path, &[], |_: Outline| Ok(())).is_ok();
    path.is_dir() || is_archive(path) || has_extension(path, "json") && path.is_file() && is_one()
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn is_archive(path: &Path) -> bool {
    has_extension(path, "tar") || has_extension(path, "xz")
}

/// Hidden files are left out, such as the `._` copies that macOS adds to an archive.
fn is_session_file(path: &Path) -> bool {
    has_extension(path, "json") && !path.file_name().and_then(OsStr::to_str).is_some_and(|name| name.starts_with('.'))
}

/// The turns of each session that has any, in order of the files' names.
pub(super) fn read(path: &Path, options: &AgentOptions) -> anyhow::Result<Vec<Arc<[Turn]>>> {
    let (mut sessions, mut passages) = (Vec::new(), 0);
    let mut add = |name: &Path, file: &mut dyn Read| {
        for turns in read_file(file, options).with_context(|| format!("cannot read {}", name.display()))? {
            passages += turns.iter().map(|turn| turn.prompt.len()).sum::<usize>();
            ensure!(passages <= MAX_PASSAGES, "{} holds too many requests: replay a part of it", path.display());
            sessions.push((name.to_owned(), turns));
        }
        Ok(())
    };
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let open = |path: &Path| File::open(path).map(BufReader::new).with_context(|| cannot_read(path));
    if path.is_dir() {
        for entry in fs::read_dir(path).with_context(|| cannot_read(path))? {
            let name = entry?.path();
            if is_session_file(&name) {
                add(&name, &mut open(&name)?)?;
            }
        }
    } else if is_archive(path) {
        let file = open(path)?;
        let bytes: Box<dyn Read> =
            if has_extension(path, "xz") { Box::new(XzReader::new(file, true)) } else { Box::new(file) };
        for entry in tar::Archive::new(bytes).entries()? {
            let mut entry = entry.with_context(|| cannot_read(path))?;
            let name = path.join(entry.path()?);
            if entry.header().entry_type().is_file() && is_session_file(&name) {
                add(&name, &mut entry)?;
            }
        }
    } else {
        add(path, &mut open(path)?)?;
    }
    sessions.retain(|(_, turns)| !turns.is_empty());
    ensure!(!sessions.is_empty(), "{} holds no `.json` file of a session with a request", path.display());
    sessions.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(sessions.into_iter().map(|(_, turns)| turns).collect())
}

fn read_file(file: &mut dyn Read, options: &AgentOptions) -> anyhow::Result<Vec<Arc<[Turn]>>> {
    let mut file = file.take(MAX_FILE_BYTES);
    let text = std::io::read_to_string(&mut file)?;
    ensure!(file.limit() > 0, "a session's file must be under 1 GiB");
    json_lines::parse_all(&text, &["think_time"], |Recording { block_size, requests }| {
        ensure!((1..=MAX_TOKENS).contains(&block_size), "`block_size` must be from 1 to {MAX_TOKENS}");
        let own = requests.into_iter().enumerate().filter(|(_, row)| row.kind != "subagent");
        let check = |(number, row): (usize, Row)| {
            row.into_request(block_size).with_context(|| format!("`requests[{number}]`")).transpose()
        };
        Ok(turns(&own.filter_map(check).collect::<anyhow::Result<Vec<_>>>()?, block_size, options))
    })
}

impl Row {
    /// `None` for a prompt that fills no block.
    fn into_request(self, block_size: u32) -> anyhow::Result<Option<Request>> {
        let Whole(input) = self.input.context("missing field `in`")?;
        let Whole(output) = self.out.context("missing field `out`")?;
        let blocks = Vec::from_iter(self.hash_ids.context("missing field `hash_ids`")?.into_iter().map(|Whole(id)| id));
        ensure!(input.max(output) <= MAX_TOKENS, "`in` and `out` must be at most {MAX_TOKENS}");
        let (full, ids) = (input / block_size, blocks.len());
        ensure!(
            (full as usize..=input.div_ceil(block_size) as usize).contains(&ids),
            "{input} tokens in blocks of {block_size} need {full} `hash_ids`, not {ids}"
        );
        let pause = self.think_time.unwrap_or(0.0).max(0.0);
        Ok((ids > 0).then_some(Request { blocks, output, pause }))
    }
}

/// Joins blocks into passages. Every prompt of a session is cut at the same depths, among them each depth at which one
/// ends or leaves the earlier ones, so prompts share the passages of exactly their common blocks.
fn turns(requests: &[Request], block_size: u32, options: &AgentOptions) -> Arc<[Turn]> {
    let (mut cuts, mut seen, mut replies) = (BTreeSet::new(), HashSet::<u64>::new(), HashSet::new());
    for Request { blocks, .. } in requests {
        let known = blocks.iter().take_while(|&id| seen.contains(id)).count();
        seen.extend(&blocks[known..]);
        cuts.extend([known, blocks.len()].into_iter().chain((0..blocks.len()).step_by(PASSAGE_BLOCKS)));
        // The first new block stands for the last reply, so that each step adds messages, as an agent's does.
        if known > 0 && known + 1 < blocks.len() {
            cuts.insert(known + 1);
            replies.insert(blocks[known]);
        }
    }
    let depth = |blocks: usize| (blocks as u32 * block_size).div_ceil(options.shrink);
    let turn = |Request { blocks, output, pause }: &Request| {
        let cuts = cuts.range(..=blocks.len());
        let passage = |(&start, &end): (&usize, &usize)| Passage {
            id: blocks[start..end].iter().fold(0, |hash, id| xxh3_64_with_seed(&id.to_le_bytes(), hash)),
            tokens: depth(end) - depth(start),
            voice: if replies.contains(&blocks[start]) { Voice::Assistant } else { Voice::User },
        };
        Turn {
            pause: pause.min(options.max_pause) / options.speedup,
            prompt: cuts.clone().zip(cuts.skip(1)).map(passage).filter(|passage| passage.tokens > 0).collect(),
            is_cut: false,
            output: output.div_ceil(options.shrink).max(1),
        }
    };
    requests.iter().map(turn).collect()
}
