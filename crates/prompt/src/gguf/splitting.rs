//! How a byte-level vocabulary cuts a text into words. A GGUF file has only a name for that, `tokenizer.ggml.pre`.

const CONTRACTION: &str = "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";

pub(super) struct Splitting {
    /// Each cuts the pieces that the one before it has left.
    pub(super) patterns: Vec<String>,
    /// Whether a word that is a token is taken as it is, whatever the merges would make of it.
    pub(super) whole_words: bool,
    /// Whether a text starts with the start token, unless the file says.
    pub(super) starts: bool,
}

impl Splitting {
    pub(super) fn named(name: &str) -> Option<Self> {
        let plain = |patterns: &[&str]| Self {
            patterns: patterns.iter().map(|&pattern| pattern.into()).collect(),
            whole_words: false,
            starts: false,
        };
        let like_tiktoken = |pattern: &str| Self { whole_words: true, starts: true, ..plain(&[pattern]) };
        Some(match name {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "lfm2" => like_tiktoken(&by_letters(r"\p{L}", 3)),
            "tekken" | "pixtral" => like_tiktoken(&by_case("", 1)),
            "dbrx" | "smaug-bpe" => plain(&[&by_letters(r"\p{L}", 3)]),
            "qwen2" | "deepseek-r1-qwen" => plain(&[&by_letters(r"\p{L}", 1)]),
            "qwen35" => plain(&[&by_letters(r"\p{L}\p{M}", 1)]),
            "gpt-4o" => plain(&[&by_case(&format!("{CONTRACTION}?"), 3)]),
            "smollm" | "refact" | "starcoder" => plain(&[r"\p{N}", GPT2]),
            "gpt-2" | "phi-2" | "granite-docling" => plain(&[GPT2]),
            _ => return None,
        })
    }
}

/// A word is a run of `letters`, and a number has at most `digits` digits.
fn by_letters(letters: &str, digits: usize) -> String {
    format!(r"{CONTRACTION}|{LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{BLANKS}")
}

/// A capital starts a new word, which has an `ending`. As in llama.cpp, only ASCII letters have a case.
fn by_case(ending: &str, digits: usize) -> String {
    let (upper, lower) = (r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]");
    let words = format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}");
    format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}")
}
