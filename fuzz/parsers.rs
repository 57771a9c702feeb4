//! Tries every parser's claim on each input. `scripts/fuzz` runs it.
#![no_main]

#[path = "../crates/api/tests/api/claims.rs"]
mod claims;
#[path = "../crates/gguf/tests/gguf/claim.rs"]
mod gguf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    claims::ALL.iter().for_each(|claim| claim(bytes));
    gguf::a_header_is_refused_or_sound(bytes);
});
