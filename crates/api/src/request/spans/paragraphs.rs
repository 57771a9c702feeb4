//! Telling retrieved documents from the instructions and the question around them, in a prompt that only has line breaks.
//!
//! A document must give the same spans wherever it stands, although frameworks glue the first one to a heading and the
//! last to the question. So the text is cut into *paragraphs* at blank lines, rules, tags, headings and labels, and
//! trimmed. Which of those are documents depends on whether a *lead-in*, such as "use the following context", has come.

use std::ops::Range;

/// The fewest bytes in a document after a lead-in.
const SHORTEST_ANNOUNCED: usize = 100;
/// The fewest without one. No text is wrapped at this width, so a line this long is a paragraph too.
const SHORTEST_UNANNOUNCED: usize = 200;
const LONGEST_LABEL: usize = 24;

const DOCUMENT_WORDS: [&str; 10] =
    ["context", "document", "passage", "source", "excerpt", "information", "result", "note", "article", "content"];
const POINTING_WORDS: [&str; 5] = ["following", "below", "these", "retrieved", "provided"];
const QUESTION_WORDS: [&str; 4] = ["question", "query", "answer", "instruction"];
/// How a request begins that is no question.
const ASKING_WORDS: [&str; 10] =
    ["answer", "based", "compare", "explain", "given", "now", "please", "summarize", "using", "write"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Paragraph,
    /// A heading, a tag or a label that announces documents.
    LeadIn,
    /// A label such as `Question:`.
    Question,
}

struct Piece {
    kind: Kind,
    bytes: Range<usize>,
}

/// A system prompt repeats from request to request, and is cached whole, so it has documents only after a lead-in.
pub(super) fn documents(text: &str, ends_every_line: bool, is_system: bool) -> Vec<Range<usize>> {
    let mut pieces = cut(text, ends_every_line);
    // The last question runs to the next lead-in, or to the end.
    let question =
        pieces.iter().rposition(|piece| piece.kind == Kind::Question && !is_answer_label(&text[piece.bytes.clone()]));
    if let Some(first) = question {
        let length = pieces[first..].iter().take_while(|piece| piece.kind != Kind::LeadIn).count();
        // A question that comes first, with no heading after it, is one paragraph.
        let comes_first = !pieces[..first]
            .iter()
            .any(|piece| piece.bytes.len() >= SHORTEST_ANNOUNCED && !announces(&text[piece.bytes.clone()]));
        pieces.drain(first..first + if comes_first { length.min(2) } else { length });
    } else {
        pieces.pop_if(|last| last.kind == Kind::Paragraph && asks(&text[last.bytes.clone()]));
    }
    // After the first long paragraph of a user's message, a lead-in's words are more likely a document's own.
    let head = pieces.iter().position(|piece| !is_system && piece.bytes.len() >= SHORTEST_UNANNOUNCED);
    let is_lead_in = |piece: &Piece| piece.kind == Kind::LeadIn || announces(&text[piece.bytes.clone()]);
    let lead_in = pieces[..head.map_or(pieces.len(), |head| head + 1)].iter().position(is_lead_in);
    let at_least = |pieces: &[Piece], bytes| {
        Vec::from_iter(
            pieces
                .iter()
                .filter(|piece| piece.kind == Kind::Paragraph && piece.bytes.len() >= bytes)
                .map(|piece| piece.bytes.clone()),
        )
    };
    match lead_in {
        Some(lead_in) => at_least(&pieces[lead_in + 1..], SHORTEST_ANNOUNCED),
        None if is_system => Vec::new(),
        None => Some(at_least(&pieces, SHORTEST_UNANNOUNCED)).filter(|long| long.len() > 1).unwrap_or_default(),
    }
}

/// The spans of one document, after a lead-in.
pub(super) fn of_document(text: &str, ends_every_line: bool) -> impl Iterator<Item = &str> {
    let is_span = |piece: &Piece| piece.kind == Kind::Paragraph && piece.bytes.len() >= SHORTEST_ANNOUNCED;
    cut(text, ends_every_line).into_iter().filter(is_span).map(|piece| &text[piece.bytes])
}

fn cut(text: &str, ends_every_line: bool) -> Vec<Piece> {
    let (mut pieces, mut is_open, mut end) = (Vec::<Piece>::new(), false, 0);
    for whole in text.split_inclusive('\n') {
        end += whole.len();
        let (line, end) = (whole.trim(), end - (whole.len() - whole.trim_end().len()));
        let rest = match frame(line) {
            Some((kind, length)) => {
                let start = end - line.len();
                pieces.extend(kind.map(|kind| Piece { kind, bytes: start..start + length }));
                is_open = false;
                line[length..].trim_start()
            }
            None => line,
        };
        let stands_alone = ends_every_line || rest.len() >= SHORTEST_UNANNOUNCED;
        match pieces.last_mut() {
            _ if rest.is_empty() => {}
            Some(open) if is_open && !stands_alone => open.bytes.end = end,
            _ => pieces.push(Piece { kind: Kind::Paragraph, bytes: end - rest.len()..end }),
        }
        is_open = !rest.is_empty() && !stands_alone;
    }
    pieces
}

/// If a line starts with something that frames documents: its kind, unless it only separates, and its length.
fn frame(line: &str) -> Option<(Option<Kind>, usize)> {
    let is_rule = line.len() >= 3 && line.bytes().all(|byte| b"-=*_#`~\"".contains(&byte));
    let is_tag = line.starts_with('<') && line.find('>') == Some(line.len() - 1);
    let is_heading = line.ends_with(':') && line.len() < SHORTEST_UNANNOUNCED;
    let label = line.split_once(':').map(|(label, _)| label).filter(|label| label.len() <= LONGEST_LABEL);
    if let Some(label) = label.filter(|label| has_word(label, &QUESTION_WORDS)) {
        Some((Some(Kind::Question), label.len() + 1))
    } else if let Some(label) = label.filter(|label| !is_tag && has_word(label, &DOCUMENT_WORDS)) {
        // A label in the middle of instructions, such as "Note:", announces nothing.
        Some(((is_heading || has_word(label, &DOCUMENT_WORDS[..3])).then_some(Kind::LeadIn), label.len() + 1))
    } else if (is_tag || is_heading) && has_word(line, &DOCUMENT_WORDS) {
        Some(((!line.starts_with("</")).then_some(Kind::LeadIn), line.len()))
    } else {
        (is_rule || is_tag).then_some((None, line.len()))
    }
}

fn is_answer_label(label: &str) -> bool {
    has_word(label, &["answer"])
}

/// Whether a paragraph has a sentence that announces documents, and does not ask about them.
fn announces(paragraph: &str) -> bool {
    let addresses_the_model =
        has_word(paragraph, &["answer", "question", "use", "assist", "you", "your", "given", "below"]);
    addresses_the_model
        && paragraph
            .split(['.', '\n'])
            .any(|sentence| has_word(sentence, &DOCUMENT_WORDS) && has_word(sentence, &POINTING_WORDS))
}

fn asks(paragraph: &str) -> bool {
    let ending = &paragraph[paragraph.floor_char_boundary(paragraph.len().saturating_sub(SHORTEST_ANNOUNCED))..];
    let opening = paragraph.split([' ', ',']).next().unwrap_or_default();
    ending.contains(['?', '？']) || ending.ends_with(':') || has_word(opening, &ASKING_WORDS)
}

/// In any case, and in the singular or the plural.
fn has_word(text: &str, words: &[&str]) -> bool {
    let is_listed = |word: &str| words.iter().any(|listed| listed.eq_ignore_ascii_case(word));
    text.split(|letter: char| !letter.is_ascii_alphabetic())
        .any(|word| is_listed(word) || word.strip_suffix(['s', 'S']).is_some_and(is_listed))
}
