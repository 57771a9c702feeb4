use fastrand::Rng;
use kvloom_prompt::StopStrings;

/// A small alphabet, so that partial and overlapping matches are common. "é" and "è" share their first byte.
fn word(rng: &mut Rng, most: usize) -> String {
    (0..rng.usize(1..=most)).map(|_| rng.choice(['a', 'b', 'é', 'è']).unwrap()).collect()
}

/// What may be shown of `text`, and the stop string that ends it after byte `armed_from`, by brute force.
fn expected<'a>(text: &'a str, stops: &'a [String], include: bool, armed_from: usize) -> (&'a str, Option<&'a str>) {
    let boundaries = || (0..=text.len()).filter(|&at| text.is_char_boundary(at));
    for end in boundaries().filter(|&end| end > armed_from) {
        if let Some(stop) = stops.iter().find(|stop| text[..end].ends_with(*stop)) {
            return (&text[..end - if include { 0 } else { stop.len() }], Some(stop));
        }
    }
    let could_grow = |tail: &str| stops.iter().any(|stop| stop.len() > tail.len() && stop.starts_with(tail));
    let held = boundaries().find(|&at| !include && could_grow(&text[at..])).unwrap_or(text.len());
    (&text[..held], None)
}

#[test]
fn exactly_the_text_that_cannot_belong_to_a_stop_string_is_released() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..3000 {
        let stops: Vec<_> = (0..rng.usize(0..4)).map(|_| word(&mut rng, 5)).collect();
        let (include, unarmed_pieces) = (rng.bool(), rng.usize(0..3));
        let mut matcher = StopStrings::new(&stops, include).matcher();
        let (mut text, mut shown, mut armed_from, mut stopped) = (String::new(), String::new(), 0, false);
        for index in 0..8 {
            let piece = word(&mut rng, 3);
            text += &piece;
            armed_from = if index < unarmed_pieces { text.len() } else { armed_from };
            let (released, stop) = matcher.push(&piece, index >= unarmed_pieces);
            shown += &released;
            assert_eq!((shown.as_str(), stop), expected(&text, &stops, include, armed_from), "{text} {stops:?}");
            stopped = stop.is_some();
            if stopped {
                break;
            }
        }
        if !stopped {
            assert_eq!(shown + &matcher.finish(), text);
        }
    }
}
