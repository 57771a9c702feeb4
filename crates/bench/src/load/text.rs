//! The text of a prompt: common words, each of which is one token to most models.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::workload::{Passage, Voice};

static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    "the of and to in is that for it with as was on be by at this have from or one had not but what all were when we \
     there can an your which their said if do will each about how up out them then she many some so these would other \
     into has more her two like him see time could no make than first been its who now people my made over did down \
     only way find use may water long little very after words called just where most know get through back much before \
     go good new write our used me man too any day same right look think also around another came come work three word \
     must because does part even place well such here take why things help put years different away again off went old \
     number great tell men say small every found still between name should home big give air line set own under read \
     last never us left end along while might next sound below saw something thought both few those always show large \
     often together asked house world going want school important until form food keep children feet land side without \
     boy once animal life enough took four head above kind began almost live page got earth need far hand high year"
        .split_whitespace()
        .collect()
});

pub(super) fn plain(prompt: &[Passage], salt: u64) -> String {
    let words = prompt.iter().flat_map(|passage| {
        let mut rng = Rng::with_seed(passage.id ^ salt);
        (0..passage.tokens).flat_map(move |_| [" ", WORDS[rng.usize(..WORDS.len())]])
    });
    words.collect()
}

/// With `spans`, each document is a content part that is marked as one.
pub(super) fn messages(prompt: &[Passage], salt: u64, spans: bool) -> Vec<Value> {
    let is_span = |passage: &Passage| spans && passage.voice == Voice::Document;
    let part = |passage: &Passage| json!({"type": "text", "text": plain(&[*passage], salt), "span": is_span(passage)});
    let message = |passages: &[Passage]| {
        let content: Value =
            if is_span(&passages[0]) { passages.iter().map(part).collect() } else { plain(passages, salt).into() };
        json!({"role": passages[0].voice.role(), "content": content})
    };
    prompt.chunk_by(|a, b| a.voice.role() == b.voice.role()).map(message).collect()
}
