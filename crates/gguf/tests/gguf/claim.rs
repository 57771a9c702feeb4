//! What holds of the parser for any bytes. The fuzzer tries it too.

use kvloom_gguf::Header;

/// A header is refused in one line, or else its tensors lie within the file.
pub(crate) fn a_header_is_refused_or_sound(file: &[u8]) {
    match Header::parse(file, file.len() as u64) {
        Err(fault) => assert!(!fault.to_string().contains('\n') && fault.to_string().len() < 2000, "{fault}"),
        Ok(header) => {
            assert!(header.tensors.iter().all(|tensor| tensor.offset + tensor.bytes <= file.len() as u64));
            assert!(header.tensors.iter().map(|tensor| tensor.bytes).sum::<u64>() <= file.len() as u64);
        }
    }
}
