//! GBNF, the notation of llama.cpp and of vLLM's examples, rewritten as Lark.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

enum Token {
    Name(String),
    Defines,
    /// Already in Lark's notation.
    Other(String),
}

/// `None` if `text` does not start as GBNF. Whatever else is wrong is left for Lark's parser to name.
pub(crate) fn to_lark(text: &str) -> Option<String> {
    let (mut rules, mut tokens) = (Vec::<(String, Vec<Token>)>::new(), tokens(text).peekable());
    while let Some(token) = tokens.next() {
        match token {
            Token::Name(name) if tokens.next_if(|next| matches!(next, Token::Defines)).is_some() => {
                rules.push((name, Vec::new()));
            }
            token => rules.last_mut()?.1.push(token),
        }
    }
    let regular = regular(&rules);
    let places: HashMap<_, _> = rules.iter().enumerate().map(|(place, (name, _))| (name.as_str(), place)).collect();
    // Lark tells a terminal from a rule by its case, and GBNF's names may differ in nothing else.
    let rename = |name: &str| match places.get(name) {
        Some(&place) if regular[place] => format!("T{place}"),
        Some(place) => format!("r{place}"),
        None => name.to_owned(),
    };
    let mut lark = format!("start: {}\n", rename("root"));
    for (name, body) in &rules {
        let words = body.iter().map(|token| match token {
            Token::Name(name) => rename(name),
            Token::Defines => "::=".to_owned(),
            Token::Other(word) => word.clone(),
        });
        lark += &format!("{}: {}\n", rename(name), words.collect::<Vec<_>>().join(" "));
    }
    (!rules.is_empty()).then_some(lark)
}

/// Which rules reach no recursion. As terminals they are matched by an automaton, which is far faster.
fn regular(rules: &[(String, Vec<Token>)]) -> Vec<bool> {
    let (mut users, mut waiting) = (HashMap::<&str, Vec<usize>>::new(), vec![0_usize; rules.len()]);
    for (place, (_, body)) in rules.iter().enumerate() {
        for token in body {
            if let Token::Name(name) = token {
                users.entry(name).or_default().push(place);
                waiting[place] += 1;
            }
        }
    }
    let mut ready: Vec<_> = (0..rules.len()).filter(|&place| waiting[place] == 0).collect();
    while let Some(place) = ready.pop() {
        for user in users.remove(rules[place].0.as_str()).unwrap_or_default() {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then_some(user));
        }
    }
    waiting.into_iter().map(|count| count == 0).collect()
}

fn tokens(text: &str) -> impl Iterator<Item = Token> {
    let mut chars = text.trim_start_matches('\u{feff}').chars().peekable();
    let in_name = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    std::iter::from_fn(move || {
        loop {
            return Some(match chars.next()? {
                '#' => {
                    while chars.next_if(|&c| c != '\n').is_some() {}
                    continue;
                }
                c if c.is_whitespace() => continue,
                c if in_name(&c) => {
                    Token::Name([c].into_iter().chain(std::iter::from_fn(|| chars.next_if(in_name))).collect())
                }
                ':' if chars.next_if_eq(&':').is_some() && chars.next_if_eq(&'=').is_some() => Token::Defines,
                '"' => Token::Other(format!("\"{}\"", enclosed(&mut chars, '"').replace('\n', "\\n"))),
                '[' => Token::Other(format!("/[{}]/", enclosed(&mut chars, ']'))),
                '{' => Token::Other(format!("{{{}}}", enclosed(&mut chars, '}'))),
                '.' => Token::Other("/(?s:.)/".into()),
                c => Token::Other(c.into()),
            });
        }
    })
}

/// Up to `end`. In a character class, what only a regex gives a meaning is escaped.
fn enclosed(chars: &mut Peekable<Chars<'_>>, end: char) -> String {
    let mut inside = String::new();
    while let Some(c) = chars.next().filter(|&c| c != end) {
        match c {
            '\\' if chars.next_if_eq(&'x').is_some() => inside += "\\u00",
            '\\' if end == ']' && chars.next_if_eq(&'"').is_some() => inside.push('"'),
            '\\' => inside.extend(['\\'].into_iter().chain(chars.next())),
            '/' | '[' | '&' | '~' if end == ']' => inside.extend(['\\', c]),
            c => inside.push(c),
        }
    }
    inside
}
