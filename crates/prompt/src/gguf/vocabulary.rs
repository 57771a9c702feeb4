//! A tokenizer that gives the ids that llama.cpp gives for a GGUF file.

use kvloom_gguf::{Header, Value as Entry};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, Result, Tokenizer};

use super::splitting::Splitting;

/// The longest token. Finding a SentencePiece token's merges takes the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;
/// Values of `tokenizer.ggml.token_type`.
const NORMAL: u32 = 1;
const UNKNOWN: u32 = 2;
const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;

pub(super) struct Vocabulary<'a> {
    header: &'a Header,
    /// Indexed by id.
    tokens: Vec<&'a str>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn of(header: &'a Header) -> Result<Self> {
        let tokens = header.get("tokenizer.ggml.tokens").and_then(Entry::as_list).ok_or("it has no tokenizer")?;
        let text = |token: &'a Entry| token.as_str().filter(|token| token.len() <= MAX_TOKEN_BYTES);
        let tokens = tokens.iter().map(text).collect::<Option<_>>();
        Ok(Self { header, tokens: tokens.ok_or(format!("a token is not a text of up to {MAX_TOKEN_BYTES} bytes"))? })
    }

    fn get(&self, key: &str) -> Option<&'a Entry> {
        self.header.get(&format!("tokenizer.ggml.{key}"))
    }

    fn list(&self, key: &str) -> &'a [Entry] {
        self.get(key).and_then(Entry::as_list).unwrap_or_default()
    }

    fn flag(&self, key: &str, default: bool) -> bool {
        self.get(key).and_then(Entry::as_flag).unwrap_or(default)
    }

    /// The id and text of `bos`, `eos` and their like.
    pub(super) fn named(&self, name: &str) -> Option<(u32, &'a str)> {
        let id = self.get(&format!("{name}_token_id"))?.as_u32()?;
        Some((id, self.tokens.get(id as usize)?))
    }

    pub(super) fn tokenizer(&self) -> Result<Tokenizer> {
        let ids: Vocab = self.tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
        if ids.len() < self.tokens.len() {
            return Err("its vocabulary has a token twice".into());
        }
        let (mut stages, model, merges, starts) = match self.get("model").and_then(Entry::as_str).unwrap_or_default() {
            "gpt2" => {
                let name = self.get("pre").and_then(Entry::as_str).unwrap_or("default");
                let Splitting { patterns, whole_words, starts } =
                    Splitting::named(name).ok_or(format!("its pre-tokenizer {name:.64?} is not implemented"))?;
                (
                    self.byte_level(&patterns),
                    BPE::builder().ignore_merges(whole_words),
                    self.listed_merges(&ids),
                    starts,
                )
            }
            "llama" => (self.sentence_piece(true), BPE::builder().byte_fallback(true), self.scored_merges(&ids), true),
            "gemma4" => {
                let mut stages = self.sentence_piece(false);
                stages["pre_tokenizer"] = split(r"[^\n]+|\n+");
                (stages, BPE::builder().byte_fallback(true), self.listed_merges(&ids), true)
            }
            other => return Err(format!("its tokenizer is {other:.64?}, not \"gpt2\", \"llama\" or \"gemma4\"").into()),
        };
        stages["model"] = json!({"type": "BPE", "vocab": {}, "merges": []});
        stages["post_processor"] = self.ends(starts);
        let mut tokenizer: Tokenizer = stages.to_string().parse()?;
        tokenizer.with_model(model.vocab_and_merges(ids, merges).build()?);
        tokenizer.add_tokens(self.added_tokens())?;
        Ok(tokenizer)
    }

    fn byte_level(&self, patterns: &[String]) -> Value {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let steps: Vec<_> = patterns.iter().map(|pattern| split(pattern)).chain([bytes.clone()]).collect();
        json!({
            "normalizer": self.flag("normalizer.nfc", false).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": bytes,
        })
    }

    /// Unless the file says, a text gets a space before it if `spaced`.
    fn sentence_piece(&self, spaced: bool) -> Value {
        let spaced = usize::from(self.flag("add_space_prefix", spaced));
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let normalizers = [json!({"type": "Prepend", "prepend": "▁"}), replace(" ", "▁")];
        let strip = json!({"type": "Strip", "content": " ", "start": spaced, "stop": 0});
        json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers[1 - spaced..]},
            "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        })
    }

    /// What puts the start and end tokens around a text. `starts` is for a file that does not say.
    fn ends(&self, starts: bool) -> Value {
        let wanted = |name, default| self.named(name).filter(|_| self.flag(&format!("add_{name}_token"), default));
        let (first, last) = (wanted("bos", starts), wanted("eos", false));
        let piece = |(_, text): (u32, &str)| json!({"SpecialToken": {"id": text, "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let pieces: Vec<_> = first.map(piece).into_iter().chain([text]).chain(last.map(piece)).collect();
        let entry = |(id, text): (u32, &str)| (text.to_owned(), json!({"id": text, "ids": [id], "tokens": [text]}));
        let tokens: Value = first.into_iter().chain(last).map(entry).collect();
        json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens})
    }

    fn kinds(&self) -> impl Iterator<Item = u32> {
        self.list("token_type").iter().map(|kind| kind.as_u32().unwrap_or(NORMAL)).chain(std::iter::repeat(NORMAL))
    }

    /// The tokens that are found in a text before it is cut into words.
    fn added_tokens(&self) -> Vec<AddedToken> {
        // Phi-3's swallow the white space after them, which its files do not say.
        let name = self.header.text("general.name").unwrap_or_default().to_ascii_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let added = |(&token, kind): (&&str, u32)| {
            let strips = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
            let added = || AddedToken::from(token, kind != USER_DEFINED).normalized(false).rstrip(strips);
            matches!(kind, UNKNOWN | CONTROL | USER_DEFINED).then(added)
        };
        self.tokens.iter().zip(self.kinds()).filter_map(added).collect()
    }

    fn listed_merges(&self, ids: &Vocab) -> Merges {
        let pair = |merge: &Entry| {
            // The first of the two may itself be a space.
            let merge = merge.as_str()?;
            let (space, _) = merge.match_indices(' ').find(|&(at, _)| at > 0)?;
            let (left, right) = (&merge[..space], &merge[space + 1..]);
            [left, right, &[left, right].concat()]
                .iter()
                .all(|&token| ids.contains_key(token))
                .then(|| (left.into(), right.into()))
        };
        self.list("merges").iter().filter_map(pair).collect()
    }

    /// SentencePiece joins the two neighbours that make the token with the highest score.
    fn scored_merges(&self, ids: &Vocab) -> Merges {
        let scores =
            self.list("scores").iter().map(|score| score.as_f64().unwrap_or(0.0)).chain(std::iter::repeat(0.0));
        let mut tokens: Vec<_> = self.tokens.iter().zip(scores).collect();
        tokens.sort_by(|one, other| other.1.total_cmp(&one.1));
        // Of two ways to make one token, the one with the longer left half comes earlier in a run of one character.
        let halves =
            tokens.into_iter().flat_map(|(token, _)| token.char_indices().rev().map(|(at, _)| token.split_at(at)));
        let known = halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
        known.map(|(left, right)| (left.into(), right.into())).collect()
    }
}

fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}
