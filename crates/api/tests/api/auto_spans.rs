use kvloom_api::{AutoSpans, Speaker};

fn documents() -> [String; 3] {
    ["ferry", "market", "bridge"]
        .map(|name| format!("The {name} opens at six, and closes at dusk. ").repeat(6).trim().into())
}

fn found<'a>(separator: &str, speaker: Speaker, text: &'a str) -> Vec<&'a str> {
    AutoSpans::new(separator).find(text, speaker).into_iter().map(|span| &text[span]).collect()
}

/// Each template has `{}` where the documents go, joined by its second part.
#[test]
fn every_document_is_found_alone_however_a_prompt_frames_it() {
    let long_question = format!("{} What opens first?", "I have been wondering about this all week. ".repeat(6));
    let (user, system) = (Speaker::User, Speaker::System);
    let instruction = "You help with questions. Use the following pieces of retrieved context to answer. ".repeat(3);
    let cases = [
        (user, "{}".to_owned(), "\n\n"),
        (user, "{}\n\nWhat opens first?".into(), "\n\n"),
        (user, format!("{{}}\n\n{long_question}"), "\n\n"),
        (user, "Question: What opens first?\n\n{}".into(), "\n\n"),
        (
            user,
            "Context is below.\n--------\n{}\n--------\nAnswer from it.\nQuery: Why?\nAnswer: ".into(),
            "\n\nfile_path: a.txt\n\n",
        ),
        (user, format!("{instruction}\nQuestion: {long_question} \nContext: {{}} \nAnswer:"), "\n\n"),
        (
            user,
            format!("{instruction}\n\n{{}}\n\nQuestion: {long_question}\n\n{long_question}\nHelpful Answer:"),
            "\n\n",
        ),
        (user, "Given these documents, answer.\nDocuments:\n\n    {}\n\nQuestion: Why?\nAnswer:".into(), "\n\n    "),
        (user, "Documents:\r\n{}\r\nQuestion: Why?".into(), "\r\n"),
        (system, "Answer from this alone:\n\n<context>\n{}\n</context>".into(), "\n\n"),
        (system, format!("{instruction}\n\n{{}}"), "\n\n"),
        (system, "Here are the relevant documents:\n\n{}\n\nInstruction: Be brief.".into(), "\n\n"),
    ];
    for (speaker, template, separator) in cases {
        let text = template.replace("{}", &documents().join(separator));
        assert_eq!(found("\n\n", speaker, &text), documents(), "{template}");
    }
}

#[test]
fn a_wrapped_document_is_one_span_and_is_warmed_as_it_is_found() {
    let wrapped = documents().map(|document| document.replace(". ", ".\n"));
    let text = format!("Context: {} \nAnswer:", wrapped.join("\n\n"));
    assert_eq!(found("\n\n", Speaker::User, &text), wrapped);
    assert_eq!(AutoSpans::new("\n\n").spans_of(&format!("file_path: a.txt\n\n{}\n", wrapped[0])), wrapped[..1]);
}

#[test]
fn plain_chat_has_no_documents() {
    let [first, ..] = documents();
    for (speaker, text) in [
        (Speaker::User, "Hello.\n\nI have two things.\n\nOne is short.\n\nSo is the other.".into()),
        (Speaker::User, format!("{first}\n\nWhat do you think?")),
        (Speaker::System, format!("You are a guide.\n\n{}\n\nNote: be brief.\n\n{first}", documents().join("\n\n"))),
        (Speaker::Assistant, format!("Context:\n{}", documents().join("\n\n"))),
    ] {
        assert_eq!(found("\n\n", speaker, &text), [""; 0], "{text}");
    }
}

#[test]
fn a_separator_is_read_as_people_type_it() {
    for typed in [r"\n\n", r"\r\n\r\n", "\r\n\r\n"] {
        assert_eq!(AutoSpans::new(typed), AutoSpans::new("\n\n"));
    }
    assert_eq!(found(r"\n--\t", Speaker::User, "a\n--\tb\n--\tc"), ["b\n--\t"]);
    assert_eq!(found(r"\\n", Speaker::User, r"a\nb\nc"), [r"b\n"]);
    assert_eq!(found(r"\newpage", Speaker::User, r"a\newpage b\newpage c"), [r" b\newpage"]);
}

#[test]
fn spans_of_any_text_ascend_on_character_boundaries() {
    let pieces =
        ["\n", "\n\n", " ", "é", "Context:", "Question:", "Answer:", "---", "<context>", ":", "?", "\r", "\u{a0}"];
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let piece =
            |_| if rng.u8(..4) == 0 { "wörd ".repeat(rng.usize(..60)) } else { rng.choice(pieces).unwrap().into() };
        let text: String = (0..40).map(piece).collect();
        let spans = AutoSpans::new("\n\n").find(&text, Speaker::User);
        assert!(spans.iter().flat_map(|span| [span.start, span.end]).is_sorted(), "seed {seed}");
        assert!(spans.into_iter().all(|span| text.get(span).is_some_and(|span| span == span.trim())), "seed {seed}");
    }
}
