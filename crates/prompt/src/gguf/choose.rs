//! Which of a repository's files `REPO:QUANT` means.

use std::collections::BTreeSet;

use kvloom_gguf::Part;

/// The files that hold a language model. An `mmproj` file is an image encoder.
fn models(files: &[String]) -> impl Iterator<Item = &String> {
    files.iter().filter(|file| {
        let file = file.to_ascii_lowercase();
        file.ends_with(".gguf") && !file.contains("mmproj")
    })
}

/// All the parts of the model whose name ends in `quant`, in any case, or that `quant` names in full. The shortest name
/// wins, so that `Q4_K_M` is not taken for `UD-Q4_K_M`.
pub(crate) fn choose(files: &[String], quant: &str) -> Option<Vec<String>> {
    let wanted = Part::of(quant).stem.to_ascii_lowercase();
    let matches = |file: &&String| {
        let stem = Part::of(file).stem.to_ascii_lowercase();
        stem.strip_suffix(&wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    let best = models(files).filter(matches).min_by_key(|file| (Part::of(file).stem.len(), *file));
    best.map(|file| Part::of(file).all())
}

/// What `QUANT` can be among these files.
pub(crate) fn quantizations(files: &[String]) -> Vec<&str> {
    let names: BTreeSet<_> =
        models(files).filter_map(|file| Part::of(file).stem.rsplit(['-', '.', '/']).next()).collect();
    names.into_iter().collect()
}
