//! Bounds on one request, so that a small body cannot ask for unbounded work or memory.

/// The default cap on a request body.
pub const BODY_BYTES: usize = 64 << 20;
/// The default cap on all request bodies in flight together.
pub const TOTAL_BODY_BYTES: usize = 512 << 20;
/// A body up to this size still finds room when larger ones have reached that cap.
pub const SMALL_BODY_BYTES: usize = 256 << 10;
/// Choices for one prompt.
pub const N: usize = 128;
/// Choices in one request: prompts times `n`.
pub const CHOICES: usize = 1024;
/// Messages in a conversation, and parts or tool calls in a message.
pub const MESSAGES: usize = 16_384;
/// Texts to embed, or documents to rerank, in one request.
pub const POOLING_INPUTS: usize = 16_384;
/// Spans in one prompt.
pub const SPANS: usize = 16_384;
/// Images in one prompt.
pub const IMAGES: usize = 256;
pub const TOOLS: usize = 1024;
pub const TOOL_NAME_BYTES: usize = 256;
pub const STOP_STRINGS: usize = 64;
pub const STOP_STRING_BYTES: usize = 1024;
pub const STOP_TOKEN_IDS: usize = 1024;
pub const LOGIT_BIAS_ENTRIES: usize = 1024;
/// Alternatives reported for one position.
pub const TOP_LOGPROBS: usize = 20;
/// Prompt logprobs in one reply, counting every alternative of every choice.
pub const PROMPT_LOGPROB_ENTRIES: usize = 4 << 20;
pub const CACHE_SALT_BYTES: usize = 1024;
pub const REQUEST_ID_BYTES: usize = 1024;
pub const CONVERSATION_ID_BYTES: usize = 256;
/// JSON that is passed on whole, as to the chat template, and takes many times its size once parsed.
pub const FREE_FORM_BYTES: usize = 1 << 20;
/// Text that is only tokenized or counted, and so is not bounded by the model's context.
pub const TOKENIZE_BYTES: usize = 4 << 20;
pub const DETOKENIZE_TOKENS: usize = 1 << 20;
/// The default cap on all stored responses together.
pub const STORED_RESPONSE_BYTES: usize = 256 << 20;
/// What one request may bring in from stored responses.
pub const RECALLED_BYTES: usize = BODY_BYTES;
/// Members of one object that a proxy edits. Objects nested in it do not count.
pub const EDITED_MEMBERS: usize = 65_536;
/// A worker's unstreamed reply that a proxy reads.
pub const REPLY_BYTES: usize = 1 << 30;
/// One event of a worker's stream that a proxy reads.
pub const EVENT_BYTES: usize = 128 << 20;
